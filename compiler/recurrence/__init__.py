"""Turns a recurrent layer's cell into a large product before the loop, and a loop over the rest."""
