__version__ = "0.1.0"


CREATOR = "skysift"  # as our files name it
