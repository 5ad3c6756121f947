"""From a graph to a program: kernel selection, fusion, memory layout and the thread schedule."""
