"""A frozen model in the producer, whose outputs travel with the rows."""
