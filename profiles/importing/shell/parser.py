"""Reads the statements of a script. A block that is still open at the end is accepted, since a paste can be partial."""

import re

from servedeck.profiles.importing.shell import nodes
from servedeck.profiles.importing.shell.nodes import EMPTY_BLOCK, Block, Node, Simple, Text, Word
from servedeck.profiles.importing.shell.scanner import BLANK
from servedeck.profiles.importing.shell.simple_commands import SPACE, CommandScanner

_END_OF_WORD = r"(?=[\s;&|()<>]|\Z)"
_OPENER = re.compile(rf"(?:if|while|until|for|select|case|\{{|\[\[|!){_END_OF_WORD}|\(\(?")
_CLOSER = re.compile(rf"(?:then|elif|else|fi|do|done|esac|\}}){_END_OF_WORD}|\)|;;&?|;&")
_FUNCTION = re.compile(rf"function{BLANK}+([\w:.-]+)(?:{BLANK}*\(\))?|([\w:.-]+){BLANK}*\({BLANK}*\)")
_AND_OR = re.compile(r"&&|\|\|")
_PIPE = re.compile(r"\|(?!\|)&?")
_IN = re.compile(rf"in{_END_OF_WORD}")
_NAME = re.compile(r"\w+")
_END_OF_TEST = re.compile(rf"\]\]{_END_OF_WORD}|\Z")
_TEST_OPERATOR = re.compile(r"&&|\|\||[()<>|;&]")


def parse(text: str, first_line: int = 1) -> Node:
    return _Parser(text, first_line).script()


class _Parser(CommandScanner):
    def script(self) -> Node:
        blocks = [self._block()]
        while self.take(_CLOSER):  # it closes nothing
            blocks.append(self._block())
        return Block(blocks)

    def commands_of(self, text: str, line: int) -> Node:
        return parse(text, line)

    def commands_in_parentheses(self) -> Node:
        line = self.line
        body = self._block()
        self.close(")", "a (", line)
        return body

    def _closed_by(self, *closers: str) -> bool:
        found = self.at(_CLOSER)
        return bool(found and found[0] in closers and self.take(_CLOSER))

    def _block(self) -> Node:
        statements: list[Node] = []
        while True:
            self.skip_lines()
            if self.position >= len(self.text) or self.at(_CLOSER):
                return Block(statements)
            start = self.position
            statement = self._chain()
            if self.skip("&"):
                statement = nodes.Subshell(statement)
            elif not self.at(_CLOSER):
                self.skip(";")
            statements.append(statement)
            self.position = max(self.position, start + 1)

    def _chain(self) -> Node:
        line = self.line
        first = self._pipeline()
        rest = []
        while operator := self.take(_AND_OR):
            self.skip_lines()
            rest.append((operator[0], self._pipeline()))
        return nodes.Chain(first, rest, line) if rest else first

    def _pipeline(self) -> Node:
        line = self.line
        commands = [self._command()]
        while self.take(_PIPE):
            self.skip_lines()
            commands.append(self._command())
        return nodes.Pipeline(commands, line) if commands[1:] else commands[0]

    def _command(self) -> Node:
        self.take(SPACE)
        line = self.line
        if opener := self.take(_OPENER):
            compound = self._compound(opener[0], line)
            self.take(SPACE)
            while self.redirection(Simple(line, 0, 0)):
                self.take(SPACE)
            return compound
        if function := self.take(_FUNCTION):
            self.skip_lines()
            return nodes.Function(function[1] or function[2], self._command())
        return self.simple_command()

    def _compound(self, opener: str, line: int) -> Node:
        match opener:
            case "if":
                return self._if(line)
            case "while" | "until":
                condition = self._block() if opener == "while" else nodes.Negation(self._block())
                return nodes.Loop("", [], nodes.If(condition, self._loop_body(), EMPTY_BLOCK, line), line)
            case "for" | "select":
                return self._for(line)
            case "case":
                return self._case(line)
            case "[[":
                return self._test()
            case "!":
                return nodes.Negation(self._pipeline())
            case "((":
                return self.arithmetic()
            case "(":
                return nodes.Subshell(self.commands_in_parentheses())
        body = self._block()
        self._closed_by("}")
        return body

    def _if(self, line: int) -> Node:
        condition = self._block()
        self._closed_by("then")
        then = self._block()
        if self._closed_by("elif"):
            return nodes.If(condition, then, self._if(self.line), line)
        otherwise = self._block() if self._closed_by("else") else EMPTY_BLOCK
        self._closed_by("fi")
        return nodes.If(condition, then, otherwise, line)

    def _loop_body(self) -> Node:
        self.take(SPACE)
        self.skip(";")
        self.skip_lines()
        self._closed_by("do")
        body = self._block()
        self._closed_by("done")
        return body

    def _for(self, line: int) -> Node:
        self.take(SPACE)
        if self.skip("(("):
            counting = self.arithmetic()
            return nodes.Loop("", [], nodes.If(counting, self._loop_body(), EMPTY_BLOCK, line), line)
        name = self.take(_NAME)
        self.skip_lines()
        words: list[Word] = [(nodes.Parameter("@", line, True),)]
        if self.take(_IN):
            words = []
            while self.take(SPACE) and (word := self.word()):
                words.append(word)
        return nodes.Loop(name[0] if name else "", words, self._loop_body(), line)

    def _case(self, line: int) -> Node:
        self.take(SPACE)
        subject = self.word()
        self.skip_lines()
        self.take(_IN)
        arms: list[tuple[list[Word], Node]] = []
        while True:
            self.skip_lines()
            if self._closed_by("esac") or not (patterns := self._patterns()):
                return nodes.Case(subject, arms, line)
            arms.append((patterns, self._block()))
            self._closed_by(";;", ";&", ";;&")

    def _patterns(self) -> list[Word]:
        self.skip("(")
        patterns = []
        while self.take(SPACE) and (word := self.word()):
            patterns.append(word)
            self.take(SPACE)
            self.skip("|")
        return patterns if self.skip(")") else []

    def _test(self) -> Node:
        words: list[Word] = []
        while True:
            self.skip_lines()
            if self.take(_END_OF_TEST):
                return nodes.Test(words)
            operator = self.take(_TEST_OPERATOR)
            words.append((Text(operator[0], False),) if operator else self.word())
