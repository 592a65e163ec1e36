"""Uploads of host-resident weights under OpenCL, on the CPU's runtime."""

import subprocess
import sys

# A process of its own, since the fault would stop every thread of the one that has it.
BEHIND_A_LONG_STEP = """if True:
    import threading
    import numpy as np
    import pyopencl as cl
    from rowsplit.drivers import discovery, opencl
    from rowsplit.drivers.opencl_uploads import Uploader
    from rowsplit.options import Options
    from rowsplit.program import Upload

    context = opencl.Driver(discovery.survey(gpus=False).devices[0], 1, Options().kernel_folder).context
    queue, copy, long_step = cl.CommandQueue(context), cl.Buffer(context, 1, 4), cl.UserEvent(context)
    cl.enqueue_barrier(queue, wait_for=[long_step])
    host = {"weights": memoryview(bytearray(b"..rows"))}
    replay = Uploader(queue).record([Upload("copy", "weights", 2, 4)], {"copy": copy}, host, None)
    replay()
    threading.Timer(0.3, long_step.set_status, [cl.command_execution_status.COMPLETE]).start()
    replay()
    cl.enqueue_copy(queue, arrived := np.empty(4, np.uint8), copy)
    print(arrived.tobytes().decode())
"""


def test_other_threads_such_as_the_heartbeat_run_while_an_upload_waits_for_the_step_before():
    done = subprocess.run([sys.executable, "-c", BEHIND_A_LONG_STEP], capture_output=True, timeout=60)
    assert done.stdout == b"rows\n", done.stderr
