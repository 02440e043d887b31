"""What `python -m nanorit` and `torchrun -m -- nanorit` run."""

from nanorit import main

main()
