"""What `batchspool inspect` shows."""
