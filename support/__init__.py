"""What a reader can skip, one job a file. It may import model.py and flow.py, and never a script.

Basics     errors, cli, devices, files, figures, download
Data       pixels, images, sources, hf_datasets, classes, cache, cache_writer
Training   batches, run, monitor, copies, memory, muon
Results    checkpoint, official, pth, decoders, decoder_fit, pretrained, samples, references
"""
