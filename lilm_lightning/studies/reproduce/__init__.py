"""`lightning reproduce`: training a run again from its record, and saying how near that came."""
