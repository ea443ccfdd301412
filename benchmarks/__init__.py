"""tpuctl's own speed. Each figure is a ratio of two things that are measured side by side."""
