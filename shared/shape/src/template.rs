//! Go's templates, without loops, variables or definitions. So each part runs at most once.
//!
//! No crate for this syntax bounds the memory that a template takes.

mod functions;
mod parse;
#[cfg(test)]
mod tests;

use keyrail_volume::file_name::FileName;
use zeroize::Zeroizing;

use self::functions::Function;
use crate::{Fault, Inputs, LARGEST_VALUE, missing};

/// Of all the values that the templates of one class make on their way.
const MOST_BYTES: usize = 8 << 20;

type Text = Zeroizing<Vec<u8>>;

/// One template, parsed.
#[derive(Clone, Debug, PartialEq)]
pub struct Template(Vec<Node>);

#[derive(Clone, Debug, PartialEq)]
enum Node {
    Text(String),
    Print(Action),
    If(Action, Vec<Node>, Vec<Node>),
}

#[derive(Clone, Debug, PartialEq)]
struct Action {
    line: usize,
    expression: Expression,
}

/// A pipeline is a call whose last argument is what came before.
#[derive(Clone, Debug, PartialEq)]
enum Expression {
    Text(String),
    Number(u16),
    Key(FileName),
    Call(Function, Vec<Expression>),
}

enum Value {
    Text(Text),
    Number(u16),
    Truth(bool),
}

impl Value {
    fn into_text(self) -> Text {
        match self {
            Self::Text(text) => text,
            Self::Number(number) => number.to_string().into_bytes().into(),
            Self::Truth(truth) => truth.to_string().into_bytes().into(),
        }
    }

    fn is_true(&self) -> bool {
        match self {
            Self::Text(text) => !text.is_empty(),
            Self::Number(number) => *number != 0,
            Self::Truth(truth) => *truth,
        }
    }
}

/// How many bytes have been made so far.
#[derive(Default)]
pub(crate) struct Allowance(usize);

impl Allowance {
    fn spend(&mut self, length: usize) -> Result<(), Fault> {
        check_length(length)?;
        self.0 += length;
        match self.0 > MOST_BYTES {
            true => Err(Fault(format!(
                "the templates make over {} MiB of values in all: do less in one class",
                MOST_BYTES >> 20
            ))),
            false => Ok(()),
        }
    }
}

fn check_length(length: usize) -> Result<(), Fault> {
    match length > LARGEST_VALUE {
        true => Err(Fault(format!(
            "a value would be over {} MiB",
            LARGEST_VALUE >> 20
        ))),
        false => Ok(()),
    }
}

impl Template {
    /// An error names the line, and says what to write.
    pub fn parse(text: &str) -> Result<Self, Fault> {
        parse::nodes(text).map(Self)
    }

    /// Its text for these files.
    pub fn render(&self, inputs: &Inputs<'_>) -> Result<Text, Fault> {
        self.render_within(inputs, &mut Allowance::default())
    }

    pub(crate) fn render_within(
        &self,
        inputs: &Inputs<'_>,
        allowance: &mut Allowance,
    ) -> Result<Text, Fault> {
        let mut renderer = Renderer {
            inputs,
            allowance,
            output: Text::default(),
        };
        renderer.nodes(&self.0)?;
        Ok(renderer.output)
    }
}

struct Renderer<'a> {
    inputs: &'a Inputs<'a>,
    allowance: &'a mut Allowance,
    output: Text,
}

impl Renderer<'_> {
    fn nodes(&mut self, nodes: &[Node]) -> Result<(), Fault> {
        nodes.iter().try_for_each(|node| match node {
            Node::Text(text) => self.write(text.as_bytes()),
            Node::Print(action) => {
                let text = self.action(action)?.into_text();
                self.write(&text)
            }
            Node::If(condition, then, otherwise) => match self.action(condition)?.is_true() {
                true => self.nodes(then),
                false => self.nodes(otherwise),
            },
        })
    }

    fn write(&mut self, text: &[u8]) -> Result<(), Fault> {
        check_length(self.output.len() + text.len())?;
        self.output.extend_from_slice(text);
        Ok(())
    }

    fn action(&mut self, Action { line, expression }: &Action) -> Result<Value, Fault> {
        self.value(expression)
            .map_err(|fault| Fault(format!("line {line}: {fault}")))
    }

    fn value(&mut self, expression: &Expression) -> Result<Value, Fault> {
        let value = match expression {
            Expression::Number(number) => Value::Number(*number),
            Expression::Text(text) => Value::Text(text.clone().into_bytes().into()),
            Expression::Key(key) => {
                let text = self
                    .inputs
                    .get(key)
                    .ok_or_else(|| missing(key, self.inputs))?;
                check_length(text.len())?;
                Value::Text(text.to_vec().into())
            }
            Expression::Call(function, arguments) => {
                let arguments = arguments
                    .iter()
                    .map(|it| self.value(it))
                    .collect::<Result<_, _>>()?;
                function.call(arguments)?
            }
        };
        if let Value::Text(text) = &value {
            self.allowance.spend(text.len())?;
        }
        Ok(value)
    }
}
