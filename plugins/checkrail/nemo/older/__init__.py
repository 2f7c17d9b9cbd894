"""Bucketed batches for a `train_ds` of NeMo's older loader, the one without Lhotse.

NeMo's own code still reads the audio, augments it and tokenises the text. Only the choice of which
rows share a batch is made here.
"""
