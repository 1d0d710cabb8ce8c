"""Many runs on many devices, with evaluation, curves and checkpoints."""
