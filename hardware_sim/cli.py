"""The `hardware-sim` command."""

import math
from pathlib import Path
from typing import Annotated

from typer import Option

from acquisition.errors import InputError
from acquisition.utils.command_line import (
    ChildOption,
    TestbedOption,
    create_app,
    exit_with_parent,
    limit_blas_threads,
    run_app,
)
from acquisition.utils.units import parse_length_mm

app = create_app("Simulate the XY-tables and the base station.")


@app.command("run")
def run_command(
    write_testbed: Annotated[
        Path, Option(help="Once ready, write a testbed with the simulator's addresses.")
    ],
    testbed: TestbedOption = None,
    realtime: Annotated[bool, Option("--realtime", help="Run in real time, not faster.")] = False,
    seed: Annotated[int, Option(min=0, help="Seeds the room, the receivers and the noise.")] = 0,
    replay: Annotated[Path | None, Option(help="Replay a dataset or a raw dump.")] = None,
    skip: Annotated[int, Option(min=0, help="Start a dump at this snapshot.")] = 0,
    truth: Annotated[Path | None, Option(help="Log the true positions to a new CSV.")] = None,
    receiver_truth: Annotated[
        Path | None, Option(help="Log the true phases to a new CSV, whenever they change.")
    ] = None,
    backlash: Annotated[str, Option(metavar="LENGTH", help="The backlash of each axis.")] = "0.1mm",
    hysteresis: Annotated[
        str, Option(metavar="LENGTH", help="The hysteresis of the limit switches.")
    ] = "0mm",
    lost_steps: Annotated[float, Option(min=0, max=100, help="Steps lost in every move.")] = 0,
    scale_error: Annotated[
        float, Option(min=-0.1, max=0.1, help="The tables travel further by this fraction.")
    ] = 0,
    skew: Annotated[float, Option(min=-10, max=10, help="The axes' skew in degrees.")] = 0,
    pty: Annotated[bool, Option("--pty", help="Use pseudo-terminals, not socket://.")] = False,
    wander: Annotated[
        bool, Option("--wander", help="Move the users continuously, without the tables.")
    ] = False,
    area: Annotated[
        str | None, Option(metavar="LENGTH", help="The side of the square for --wander.")
    ] = None,
    feed_rate: Annotated[float | None, Option(min=0.5, help="Frames delivered per second.")] = None,
    backlog: Annotated[float, Option(min=0, max=10, help="Seconds that frames queue.")] = 0,
    latency: Annotated[
        float | None,
        Option(min=0, max=5, help="The radio's latency in seconds. Default: the testbed's."),
    ] = None,
    usb_latency: Annotated[
        float, Option(min=0, max=0.1, help="The maximum random serial delay in seconds.")
    ] = 0,
    clock_error: Annotated[
        float,
        Option(
            min=-0.1,
            max=0.1,
            help="Relative clock error: positive for even tables, negative for odd.",
        ),
    ] = 0,
    noise: Annotated[float, Option(min=0, help="The receivers' complex RMS noise.")] = 0.017,
    setting: Annotated[
        list[str] | None, Option(metavar="N=VALUE", help="A GRBL setting, such as 13=1.")
    ] = None,
    fault: Annotated[
        list[str] | None, Option(metavar="KIND[@N]", help="A fault, such as slip, at capture N.")
    ] = None,
    as_child: ChildOption = False,
) -> None:
    """Run the simulator until Ctrl-C."""
    limit_blas_threads()
    from acquisition.testbed import find_testbed
    from hardware_sim.grbl.stage import MechanicalErrors
    from hardware_sim.simulator import SimulatorOptions, run_simulator

    if as_child:
        exit_with_parent()
    backlash_mm, hysteresis_mm = parse_length_mm(backlash), parse_length_mm(hysteresis)
    if min(backlash_mm, hysteresis_mm) < 0:
        raise InputError(f"--backlash={backlash} and --hysteresis={hysteresis} must be 0 or more.")
    options = SimulatorOptions(
        phase_log_path=receiver_truth,
        mechanical_errors=MechanicalErrors(
            backlash_mm, hysteresis_mm, lost_steps, scale_error, skew
        ),
        realtime=realtime,
        seed=seed,
        replay_path=replay,
        skip_count=skip,
        position_log_path=truth,
        pty=pty,
        wander=wander,
        area_mm=parse_length_mm(area) if area else math.inf,
        feed_rate_hz=feed_rate,
        backlog_s=backlog,
        latency_s=latency,
        usb_latency_s=usb_latency,
        clock_error=clock_error,
        noise_rms=noise,
        fault_specs=fault or (),
        grbl_settings=dict(map(_parse_setting, setting or [])),
    )
    run_simulator(find_testbed(testbed)[0], write_testbed, options)


def _parse_setting(text: str) -> tuple[int, float]:
    key, _, value = text.lstrip("$").partition("=")
    try:
        return int(key), float(value)
    except ValueError:
        raise InputError(f"--setting={text} is invalid. Use N=VALUE, such as 13=1.") from None


def main() -> None:
    run_app(app)


if __name__ == "__main__":
    main()
