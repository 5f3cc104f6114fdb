"""The trusted side of a workload's processes: starts them, races them and has their outputs checked."""
