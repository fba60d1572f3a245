"""The label that marks a pixel as unlabelled once a reader has applied a data set's own convention."""

IGNORE = -1
