"""Walk a tree whose shape is found on the way: each task submits its children and waits.

    python flows/tree_walk.py [--nodes N]

It finishes even on one worker with one thread, because a waiting task gives up its thread.
"""

import argparse

from prefect import flow, task

from prefect_hpcdask import HPCDaskTaskRunner

BRANCHES = 4


def children(node: int, nodes: int) -> range:
    return range(node * BRANCHES + 1, min((node + 1) * BRANCHES + 1, nodes))


def weight(node: int) -> int:
    return node * node % 97 + 1


@task
def weigh_subtree(node: int, nodes: int) -> int:
    below = [weigh_subtree.submit(child, nodes) for child in children(node, nodes)]
    return weight(node) + sum(future.result() for future in below)


@flow(task_runner=HPCDaskTaskRunner(), log_prints=True)
def tree_walk(nodes: int = 40) -> int:
    total = weigh_subtree.submit(0, nodes).result()
    if total != sum(weight(node) for node in range(nodes)):
        raise RuntimeError("The cluster's total differs from a serial run's.")
    print(f"{nodes:,} nodes weigh {total:,}, as in a serial run.")
    return total


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=40)
    tree_walk(**vars(parser.parse_args()))
