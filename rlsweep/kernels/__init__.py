"""The loss, the decoder, the norm and the packed step. `rlsweep` exports their public names."""
