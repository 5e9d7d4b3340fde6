"""The one reader of logged data, for training and for estimates. It runs nothing that a file names.

`reading.read_log` turns any source into a `log.Log` of transitions. A table passes through these modules in turn:

- `files` reads it with DuckDB or pandas, with no detection of formats around them.
- `tables` gives its columns their roles, and `cells` decides what they mean, in the same way for every kind of table.
- `steps` orders the rows, and finds each one's successor and how each episode ended.

`minari_datasets` and `replays` read the sources that are transitions already. For training, `spaces` infers a log's
spaces, and `rows` lays it out as a run's storage, so that every kind of batch and every transform works on it.
"""
