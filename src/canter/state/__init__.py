"""All that an object holds, however it holds it: found, stored without pickling, put back and copied.

A built-in agent's whole state is its `state_dict`. A user's agent may also keep state in plain attributes, closures,
globals and hooks, and this package is what lets that be checkpointed, copied and exported too.

An `outline` lists everything that an object holds, by place: a path such as `self.layers[0].weight`. It rests on
`kinds` (how a value is stored), `parts` (how an object's insides are read and written) and `code` (what the user's
functions refer to). `tracked` stores whatever differs from a newly built object, or may have been drawn at random, and
`restoring` puts it back without importing anything or running a constructor. `copying` and `unregistered` serve target
networks and policies.
"""
