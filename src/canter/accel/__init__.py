"""Makes any module's `@tensor_only` methods fast. It knows no algorithm.

The `Accelerator` has a method traced (`trace`), lowered to loops (`lower`), and built and run as C (`cpu`). On a GPU it
is captured as a CUDA graph instead (`cuda`). Either is called a program, and runs only while its `guards` hold. A
policy that is exported as C goes through the same tracing and lowering (`standalone`). A run uses all this through
`engine`.

PyTorch's own compiler does not fit: it takes 20 to 50 seconds for each of these graphs, and runs the small ones at half
the speed.
"""

from canter.accel.cpu.accelerator import Accelerator

__all__ = ["Accelerator"]
