"""Running NumPy code on stand-ins for arrays, to learn what it computes and to differentiate it."""
