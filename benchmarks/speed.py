"""Compare the speed of cfspark and its peers: `python -m benchmarks.speed --help`."""

import argparse
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import print_header, print_row, run_contender, run_contender_median
from benchmarks.matrices import PEER_ITERATIONS, compute_loss, read_matrix_and_factors
from benchmarks.shapes import SHAPES, write_shape
from benchmarks.timing import CORE_COUNT

MAX_FULLY_TIMED_MLLIB_RANK = {"dense": 100, "gowalla": 256}  # 64 for other inputs.
MAX_MLLIB_SCORES = 1e9  # MLlib's top-N is timed on as many users as give this many scores.


@dataclass(frozen=True)
class Case:
    """One input at one rank."""

    input_name: str
    data_path: Path
    rank: int
    model_path: Path

    def print_result(self, task, peer_name, peer_result, cfspark_result, note=""):
        peer_seconds, cfspark_seconds = peer_result["seconds"], cfspark_result["seconds"]
        ratio = f"{peer_seconds / cfspark_seconds:.1f}x"
        memory = f"{peer_result['total_gb']:.1f} / {cfspark_result['total_gb']:.1f}"
        print_row(task, self.input_name, self.rank, peer_name, peer_seconds, cfspark_seconds, ratio, memory, note)


def compare_training(case, peer_results, nu, implicit=True):
    """Time cfspark to each peer's loss, or for PEER_ITERATIONS if the peer was extrapolated and so has no loss."""
    problem = {"data_path": case.data_path, "rank": case.rank, "nu": nu, "implicit": implicit}
    target_losses, iteration_counts = [result.get("loss") for result in peer_results.values()], [PEER_ITERATIONS]
    if None not in target_losses:
        iteration_counts = run_contender("cfspark_kernels.count_iterations", target_losses=target_losses, **problem)[
            "iterations"
        ]
    fastest_peer = min(peer_results, key=lambda name: peer_results[name]["seconds"])
    for (peer_name, peer_result), iterations in zip(peer_results.items(), iteration_counts, strict=True):
        block_counts = [CORE_COUNT if case.input_name == "gowalla" else None]  # By default Gowalla uses one task.
        if implicit and peer_name == fastest_peer:
            block_counts.append(8)
        for num_blocks in block_counts:
            result = run_contender(
                "cfspark_jobs.train_als",
                iterations=iterations,
                num_blocks=num_blocks,
                model_path=case.model_path,
                **problem,
            )
            loss_note = "peer extrapolated from 1 iteration"
            if "loss" in peer_result:
                loss = compute_loss(*read_matrix_and_factors(case.data_path, case.model_path), nu, implicit)
                loss_note = f"loss {peer_result['loss']:.5g} / {loss:.5g}"
            note = f"{result['num_blocks']} blocks, {iterations} iterations, {loss_note}"
            note += f", JVM start {result['startup_seconds']:.1f} s"
            case.print_result("ALS" if implicit else "explicit ALS", peer_name, peer_result, result, note)


def compare_with_mllib(case, implicit=True):
    extrapolate = case.rank > MAX_FULLY_TIMED_MLLIB_RANK.get(case.input_name, 64)
    model_path = f"{case.model_path}-mllib"
    options = {"model_path": model_path, "implicit": implicit, "extrapolate": extrapolate}
    result = run_contender("spark_peers.train_als", data_path=case.data_path, rank=case.rank, **options)
    if not extrapolate:
        result["loss"] = compute_loss(*read_matrix_and_factors(case.data_path, model_path), 1, implicit)
    compare_training(case, {"MLlib": result}, nu=1, implicit=implicit)


def compare_with_libraries(case):
    problem = {"data_path": case.data_path, "rank": case.rank}
    irspack_result = run_contender("local_peers.train_irspack", **problem)
    compare_training(
        case, {"irspack": irspack_result, "implicit": run_contender("implicit_peer.train_als", **problem)}, nu=0
    )
    irspack_iteration = irspack_result | {"seconds": irspack_result["iteration_seconds"]}
    kernel_result = run_contender("cfspark_kernels.run_als_iteration", **problem)
    case.print_result("ALS kernel, one iteration", "irspack", irspack_iteration, kernel_result)


def compare_top_n(case):
    paths = {"data_path": case.data_path, "model_path": case.model_path}
    run_contender("cfspark_jobs.train_als", rank=case.rank, nu=0, iterations=5, **paths)
    result = run_contender_median("cfspark_jobs.recommend_top_n", rank=case.rank, **paths)
    user_count, item_count = (
        len(pq.read_table(case.model_path / f"{side}Factors", columns=["id"])) for side in ("user", "item")
    )
    mllib_fraction = min(MAX_MLLIB_SCORES / (user_count * item_count), 1)
    library_fraction = min(4 * mllib_fraction, 1)
    for peer_name, contender, fraction, arguments in (
        ("MLlib", "spark_peers.recommend_top_n", mllib_fraction, {"model_path": case.model_path, "rank": case.rank}),
        ("Faiss", "local_peers.search_faiss", library_fraction, paths),
        ("implicit", "implicit_peer.recommend_top_n", library_fraction, paths),
    ):
        peer_result = run_contender_median(contender, fraction=fraction, **arguments)
        case.print_result("top-100", peer_name, peer_result, result, f"peer timed on {fraction:.1%} of users")


def compare_neighbours(case):
    run_on_input = partial(run_contender, data_path=case.data_path)
    result = run_on_input("cfspark_jobs.find_neighbours")
    item_fraction = 0.2 if case.input_name == "gowalla" else 0.03
    peer_result = run_on_input("spark_peers.run_self_join", fraction=item_fraction)
    case.print_result("neighbours", "SQL self-join", peer_result, result, f"peer timed on {item_fraction:.0%} of items")
    user_fraction = item_fraction / 3
    peer_result = run_on_input("spark_peers.run_column_similarities", fraction=user_fraction)
    note = f"peer timed on {user_fraction:.0%} of users"
    case.print_result("neighbours", "columnSimilarities", peer_result, result, note)
    peer_result = run_on_input("local_peers.run_similaripy")
    case.print_result("neighbour kernel", "similaripy", peer_result, run_on_input("cfspark_kernels.find_neighbours"))


COMPARISONS = {
    "mllib": compare_with_mllib,
    "libraries": compare_with_libraries,
    "lists": compare_top_n,
    "neighbours": compare_neighbours,
    "explicit": partial(compare_with_mllib, implicit=False),
}


def write_gowalla(data_directory, work_directory):
    """Write Gowalla's training pairs with the schema of the synthetic inputs, and return the path."""
    table, path = pq.read_table(data_directory / "gowalla/train.parquet"), work_directory / "gowalla.parquet"
    ids = {name: table[name].cast("int32") for name in ("user", "item")}
    pq.write_table(pa.table(ids | {"value": pa.repeat(pa.scalar(1, "float32"), len(table))}), path)
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--races", nargs="+", choices=COMPARISONS, default=list(COMPARISONS))
    parser.add_argument("--shapes", nargs="+", choices=[*SHAPES, "gowalla"], default=["dense", "wide", "square"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[64])
    parser.add_argument("--data", type=Path, help="directory that contains gowalla/train.parquet")
    parser.add_argument("--work", type=Path, default=Path("benchmark-work"), help="directory for inputs and models")
    options = parser.parse_args()
    if "gowalla" in options.shapes and not options.data:
        parser.error("--shapes gowalla requires --data")
    options.work.mkdir(parents=True, exist_ok=True)
    print_header("Task", "Input", "Rank", "Peer", "Peer, s", "cfspark, s", "Ratio", "Peak GB", "Notes")
    for name in options.shapes:
        data_path = write_gowalla(options.data, options.work) if name == "gowalla" else write_shape(name, options.work)
        for comparison in options.races:
            ranks = [""] if comparison == "neighbours" else options.ranks
            for rank in ranks:
                COMPARISONS[comparison](Case(name, data_path, rank, options.work / "model"))


if __name__ == "__main__":
    main()
