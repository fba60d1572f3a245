"""The observer: a frozen encoder that makes other mistakes than the model, and a cheap head that it teaches."""
