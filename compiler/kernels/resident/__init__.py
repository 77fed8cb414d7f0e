"""The resident (persistent) kernel, which runs a whole recurrent layer in one launch. Start at `layout.cuh`."""
