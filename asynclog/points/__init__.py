"""This stage turns the merged entries of all ranks into the points that each sink gets.

    entries -> assembler -> window (`every`) -> stream (final points only?) -> view -> sink

The assembler decides which points are final. Sinks with equal options share a window and a stream.
Each sink has its own view, which filters the items and gives them their x values. The points of
watches go straight to the views, which downsample them. `dispatcher` has the views, and connects
the parts. The worker thread owns all of them.
"""
