//! From a template's text to its nodes.

use super::{Action, Expression, Node, functions::Function};
use crate::Fault;

/// Of parentheses, pipes and conditions within each other.
const DEEPEST: usize = 32;
const SPACE: [char; 4] = [' ', '\t', '\r', '\n'];

pub fn nodes(text: &str) -> Result<Vec<Node>, Fault> {
    let mut parser = Parser {
        rest: text,
        line: 1,
    };
    let nodes = parser.block(0).and_then(|(nodes, end)| match end {
        End::OfText => Ok(nodes),
        _ => Err("this `else` or `end` has no `if`".to_owned()),
    });
    nodes.map_err(|fault| Fault(format!("line {}: {fault}", parser.line)))
}

/// What ends a list of nodes. After `Else`, its action is still open.
enum End {
    OfText,
    Else,
    OfBlock,
}

/// An expression, and how deep it is.
type Nested = (Expression, usize);

struct Parser<'a> {
    rest: &'a str,
    line: usize,
}

impl<'a> Parser<'a> {
    fn take(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(length);
        self.line += taken.matches('\n').count();
        self.rest = rest;
        taken
    }

    fn eat(&mut self, text: &str) -> bool {
        let is_there = self.rest.starts_with(text);
        if is_there {
            self.take(text.len());
        }
        is_there
    }

    fn skip_space(&mut self) -> bool {
        !self
            .take(self.rest.len() - self.rest.trim_start_matches(SPACE).len())
            .is_empty()
    }

    /// The letters and digits that come next.
    fn peek_word(&self) -> &'a str {
        let end = self
            .rest
            .find(|it: char| !it.is_alphanumeric() && it != '_');
        &self.rest[..end.unwrap_or(self.rest.len())]
    }

    fn eat_word(&mut self, word: &str) -> bool {
        self.skip_space();
        self.peek_word() == word && self.eat(word)
    }

    fn block(&mut self, depth: usize) -> Result<(Vec<Node>, End), String> {
        let mut nodes = Vec::new();
        loop {
            let mut text = self.take(self.rest.find("{{").unwrap_or(self.rest.len()));
            let is_action = self.eat("{{");
            if self
                .rest
                .strip_prefix('-')
                .is_some_and(|it| it.starts_with(SPACE))
            {
                self.take(2);
                text = text.trim_end_matches(SPACE);
            }
            nodes.extend((!text.is_empty()).then(|| Node::Text(text.to_owned())));
            if !is_action {
                return Ok((nodes, End::OfText));
            } else if self.eat("/*") {
                let end = self.rest.find("*/").ok_or("this comment has no `*/`")?;
                self.take(end + 2);
                self.close()?;
            } else if self.eat_word("else") {
                return Ok((nodes, End::Else));
            } else if self.eat_word("end") {
                return self.close().map(|()| (nodes, End::OfBlock));
            } else if self.eat_word("if") {
                nodes.push(self.condition(deeper(depth)?)?);
            } else {
                nodes.push(Node::Print(self.action()?));
            }
        }
    }

    fn condition(&mut self, depth: usize) -> Result<Node, String> {
        let (condition, (then, end)) = (self.action()?, self.block(depth)?);
        let (otherwise, end) = match end {
            End::Else if self.eat_word("if") => {
                (vec![self.condition(deeper(depth)?)?], End::OfBlock)
            }
            End::Else => self.close().and_then(|()| self.block(depth))?,
            end => (Vec::new(), end),
        };
        match end {
            End::OfBlock => Ok(Node::If(condition, then, otherwise)),
            _ => Err(format!(
                "the `if` of line {} needs an `end` here",
                condition.line
            )),
        }
    }

    fn close(&mut self) -> Result<(), String> {
        self.skip_space();
        if self.eat("-}}") {
            self.skip_space();
        } else if !self.eat("}}") {
            return Err(self.unexpected());
        }
        Ok(())
    }

    fn unexpected(&self) -> String {
        match self.rest.chars().next() {
            None => "this `{{` has no `}}`".to_owned(),
            Some('$') => "there are no variables: repeat the expression".to_owned(),
            Some('-' | '.') => "this name goes on after a `-` or `.`: write (index . \"the-key\"). For a field of JSON, use extract".to_owned(),
            Some('\'' | '“' | '”') => "write text between plain double quotes".to_owned(),
            Some(other) => format!("{other:?} is not expected here"),
        }
    }

    fn action(&mut self) -> Result<Action, String> {
        let (line, (expression, _)) = (self.line, self.pipeline(0)?);
        self.close().map(|()| Action { line, expression })
    }

    fn pipeline(&mut self, depth: usize) -> Result<Nested, String> {
        let mut value = self.command(None, depth)?;
        while self.eat("|") {
            value = self.command(Some(value), depth)?;
        }
        Ok(value)
    }

    fn command(&mut self, piped: Option<Nested>, depth: usize) -> Result<Nested, String> {
        self.skip_space();
        let name = self.peek_word();
        if !name.starts_with(char::is_alphabetic) {
            let value = self.operand(depth)?;
            self.skip_space();
            return piped.map_or(Ok(value), |_| {
                Err("only a function can follow a `|`".to_owned())
            });
        }
        self.take(name.len());
        let is_index = name == "index";
        if is_index && !(self.skip_space() && self.eat(".")) {
            return Err(INDEX.to_owned());
        }
        let function = (!is_index).then(|| Function::named(name)).transpose()?;
        let mut arguments = Vec::new();
        while self.skip_space()
            && !["|", ")", "}}", "-}}"]
                .iter()
                .any(|it| self.rest.starts_with(it))
        {
            arguments.push(self.operand(depth)?);
        }
        arguments.extend(piped);
        let nesting = deeper(arguments.iter().map(|it| it.1).max().unwrap_or(0))?;
        let arguments = Vec::from_iter(arguments.into_iter().map(|it| it.0));
        match (function, &arguments[..]) {
            (Some(function), _) => function
                .check(&arguments)
                .map(|()| (Expression::Call(function, arguments), nesting)),
            // A key that came from a value would be named in an error.
            (None, [Expression::Text(name)]) => key(name),
            (None, _) => Err(INDEX.to_owned()),
        }
    }

    fn operand(&mut self, depth: usize) -> Result<Nested, String> {
        let word = self.peek_word();
        if self.eat("(") {
            let inner = self.pipeline(deeper(depth)?)?;
            return self
                .eat(")")
                .then_some(inner)
                .ok_or_else(|| format!("a `(` is still open: {}", self.unexpected()));
        } else if self.eat(".") {
            return match self.take(self.peek_word().len()) {
                "" => Err("a `.` needs a key after it, as in .password".to_owned()),
                name => key(name),
            };
        }
        let expression = if self.eat("`") {
            let text = self.take(self.rest.find('`').ok_or("this ` is not closed")?);
            self.take(1);
            Expression::Text(text.replace('\r', ""))
        } else if self.rest.starts_with('"') {
            Expression::Text(self.quoted()?)
        } else if word.starts_with(|it: char| it.is_ascii_digit()) {
            // Go would read a leading zero as octal.
            let number = self
                .take(word.len())
                .parse()
                .ok()
                .filter(|it: &u16| it.to_string() == word);
            Expression::Number(number.ok_or("write a number from 0 to 65535, or put it in quotes")?)
        } else if word.is_empty() {
            return Err(self.unexpected());
        } else {
            return Err(format!(
                "write .{word:.64} for a key, or put a call in parentheses"
            ));
        };
        Ok((expression, 0))
    }

    /// JSON has those of Go's escapes that are in use.
    fn quoted(&mut self) -> Result<String, String> {
        let mut strings = serde_json::Deserializer::from_str(self.rest).into_iter::<String>();
        let text = strings.next().and_then(Result::ok);
        let text =
            text.ok_or("this text is not closed on its line, or has an escape other than JSON's")?;
        self.take(strings.byte_offset());
        Ok(text)
    }
}

const INDEX: &str = "write index . \"the-key\", with the key in quotes";

fn key(name: &str) -> Result<Nested, String> {
    let name = name
        .parse()
        .map_err(|fault| format!("`{name:.64}` is no key, since {fault}"))?;
    Ok((Expression::Key(name), 0))
}

fn deeper(depth: usize) -> Result<usize, String> {
    let too_deep = || format!("over {DEEPEST} calls or conditions are within each other");
    Some(depth + 1)
        .filter(|it| *it <= DEEPEST)
        .ok_or_else(too_deep)
}
