"""What a single flag of the scripts needs, such as video, tracking or worker processes."""
