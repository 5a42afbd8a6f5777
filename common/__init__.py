"""What producers and consumers share: the queue protocol, the file format, configs and errors."""
