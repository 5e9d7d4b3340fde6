"""What a run can be given to learn from beside its own steps: logged data, and a teacher."""
