"""What is stored: queue files, `meta.pkl`, the batch schema, and their older versions."""
