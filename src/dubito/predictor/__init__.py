"""The one concrete object that joins a model, a posterior, a task and a engine."""
