"""The ways to run a recurrent layer on a GPU: a resident kernel, cuDNN's RNN, or kernels at every step."""
