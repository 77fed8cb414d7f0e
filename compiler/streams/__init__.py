"""Turns a program on whole sequences into the graph of one push of a stream.

A stream runs a program along one symbolic dimension. A frame is one index along it. A push takes a chunk of input
frames, and gives the output frames that are ready. The flush ends the stream, and gives the rest.

Each tensor becomes a `StreamedValue`, of which a push has the next few frames, or a `Whole`, which every push has all
of. A `Stage` counts the frames that are ready at some point of the graph, and a tensor's `Rate` names the stage that it
keeps up with. A `DelayBuffer` keeps the frames that a later push still needs, such as a convolution's left context.

The modules, each of which builds on those before it:

frame_counts: stages and delay buffers, and the counts that they give each push at run time.
push_graph: the graph of one push, and its builder.
rules: how each operation that works along the streamed axis is done a push at a time.
derive: the entry point, which walks the program and picks a rule for each node.
"""
