"""Pictures, tables and pages. They read predictions, never models."""
