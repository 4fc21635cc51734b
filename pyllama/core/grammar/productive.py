"""Finds the rules of a grammar that some text completes."""

from collections import defaultdict

from pyllama.core.grammar.lark_rules import Production


def productive(
    grammar: dict[str, list[Production]], quorums: dict[str, tuple[list[str], int]]
) -> dict[str, list[Production]]:
    """The rules and productions that some text completes. Any other would lead a model to a dead end.

    A quorum is a symbol that counts as complete once so many of its rules are.
    """
    known, goals = grammar.keys() | quorums.keys(), [(name, *quorum) for name, quorum in quorums.items()]

    def rules_in(production: Production) -> list[str]:
        return [name for symbol in production if (name := symbol.partition("::")[0]) in known]

    for name, productions in grammar.items():
        goals += [(name, needs, len(needs)) for needs in map(rules_in, productions)]
    waiting: dict[str, list[int]] = defaultdict(list)
    for at, (_, needs, _) in enumerate(goals):
        for need in needs:
            waiting[need].append(at)
    missing, ready, done = [count for *_, count in goals], [name for name, _, count in goals if not count], set()
    while ready:
        done.add(name := ready.pop())
        for at in waiting.pop(name, ()):
            missing[at] -= 1
            ready += [] if missing[at] else [goals[at][0]]
    return {
        name: [each for each in productions if done.issuperset(rules_in(each))]
        for name, productions in grammar.items()
        if name in done
    }
