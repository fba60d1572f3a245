"""Images, videos and labelled data sets, as users have them."""
