"""The shortcuts of a GPU's decode step, against the plain way. Without a GPU, the CPU stands in for one."""

from contextlib import closing
from dataclasses import replace

import numpy as np

from family_models import TINY, write_family
from offloading import Machine
from rowsplit.device import Survey
from rowsplit.gguf.header import map_tensor
from rowsplit.ipc.messages import ReadValue, WriteValue
from rowsplit.lower import programs
from rowsplit.lower.exchanges import Transport
from rowsplit.lower.joined import WHOLE_STEP
from rowsplit.ops.common.builder import BODY
from rowsplit.ops.common.case import INT8_ROUNDING, CaseBuilder, tokens
from rowsplit.ops.common.step_metadata import PAGE_TOKENS, STEP, step_table
from rowsplit.ops.matmul import matmul
from rowsplit.options import Options
from rowsplit.planning import planner
from rowsplit.planning.sessions import session_specs
from rowsplit.quant.formats import dequantize
from rowsplit.runtime.deployment import Deployment
from rowsplit.runtime.supervisor import Supervisor
from rowsplit.step import Limits
from rowsplit_partition.graph import Axis
from rowsplit_partition.plan import PlanRequest
from rowsplit_partition.planner import make_plan

VOCAB, WIDTH = 65536 + 5, 256


def test_a_drafts_best_logit_is_exact_and_most_others_are_lowered_estimates(target, tmp_path):
    builder, embed = CaseBuilder(tmp_path / "weights", np.random.default_rng(0)), Axis("embed", WIDTH)
    x, weights = builder.input(embed), builder.matrix("Q6_K", (Axis("vocab", VOCAB),), (embed,))
    logits = matmul(builder, x, weights)
    matrix = dequantize(map_tensor(weights.source.tensor).reshape(VOCAB, -1), "Q6_K")
    gpu, _ = Machine(target).devices
    plan = make_plan(builder.graph(0, (logits,)), PlanRequest(((0,),), (1.0,)))
    limits = Limits(VOCAB, 1, PAGE_TOKENS, 1, 1, 1, is_draft=True)
    lowered = programs.Lowering(plan, [gpu], limits, Transport("staged")).lowered()

    with closing(Supervisor(session_specs((("gpu0",),), Survey((gpu,))), Options().kernel_folder)) as workers:
        deployment = Deployment(workers, lowered, guarded=True)
        deployment.loaded.result()
        for favoured in (0, 20000, VOCAB - 1):
            hidden = builder.random.normal(0, 1, WIDTH).astype(np.float32) + 10 * matrix[favoured]
            workers.request(WriteValue(x.name), hidden.tobytes())
            table, read = step_table(tokens(1)[0].spans), ReadValue(0, logits.name, 4 * VOCAB)
            answers = deployment.submit(STEP, table, [(BODY, 1)], read=read, flops=1e9).result()
            found, expected = np.frombuffer(answers.payload, np.float32), matrix @ hidden
            is_lowered = found < expected - 16
            errors = (found + 32 * is_lowered - expected) ** 2 / np.mean(expected**2)
            assert is_lowered.mean() > 0.7 and 0.01 < errors[is_lowered].mean() < 0.1
            assert errors[~is_lowered].mean() < INT8_ROUNDING
            # The rows repeat, so the best one has twins.
            assert np.array_equal(matrix[found.argmax()], matrix[expected.argmax()])
        assert not workers.statuses()[0].broken_guards


def test_routing_in_the_gemv_and_a_step_in_one_batch_change_no_bit(target, tmp_path, monkeypatch):
    shape = replace(TINY["gpt-oss"], layers=2, experts=(40, 3, 64))
    path, machine = write_family(tmp_path / "model.gguf", shape), Machine(target)

    def run():
        with machine.engine(path, None, step_tokens=1, streams=1, context=64, draft="none") as engine:
            (program,) = engine._core._recovery.model.execution_plan.lowered.programs
            reply = "".join(engine.generate("Once", max_tokens=12, seed=1, ignore_eos=True))
            logits = engine.logits(list(range(5, 15)), batch=1)
        return reply, logits.tobytes(), {launch.kernel.entry for launch in program.sections[BODY][1]}, program

    reply, bits, entries, program = run()
    assert "route" not in entries and WHOLE_STEP in program.sections
    monkeypatch.setattr(programs, "with_routing_in_gemv", lambda _, steps: steps)
    monkeypatch.setattr(planner, "with_whole_step", lambda program: program)
    plain_reply, plain_bits, entries, _ = run()
    assert "route" in entries and (reply, bits) == (plain_reply, plain_bits)
