# Every GPU of this machine, and two CPU workers beside them.
kind: cuda
cpu_workers: 2
