"""The reference trainer and sampler. Start at `train.py`."""
