//! A rule's `when`: a CEL expression over `machine` and `request`.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::{Arc, LazyLock};

use anyhow::{Result, anyhow, bail, ensure};
use cel::common::ast::Expr;
use cel::{Context, Env, ExecutionError, Program};
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::mentions::Mentions;
use crate::machine::{Evidence, FactSchema, Facts};
use crate::text::{printable, suggest};
use crate::wire::CredentialKind;

const LONGEST: usize = 2048;

/// The most loop passes that an expression may take. Three nested loops over a machine's tags stay below this.
const MOST_PASSES: u64 = 200_000;

/// The deepest that an expression may nest. Evaluation recurses, and it runs on the request's own stack.
const DEEPEST: usize = 24;

/// The stack size of the parser's thread. The parser recurses, and would overflow an ordinary stack before it reached
/// its own depth limit.
const PARSER_STACK: usize = 64 << 20;

static ENVIRONMENT: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut environment = Env::stdlib();
    // This fails only if a name is declared twice. A rule that needed the function would then report an error.
    let _ = environment.add_extension(cel::extensions::strings);
    Arc::new(environment)
});

/// What a rule can know of a request.
#[derive(Clone, Copy, Default)]
pub struct RequestFacts {
    /// Absent for a node that was adopted, and has never asked.
    pub source: Option<IpAddr>,
    pub credential: CredentialKind,
}

impl RequestFacts {
    pub fn of(evidence: &Evidence) -> Self {
        Self { source: Some(evidence.caller), credential: evidence.request.credential }
    }
}

pub struct When {
    pub source: String,
    program: Program,
    /// The `match` keys that it reads.
    pub keys: Vec<String>,
    /// The tags and labels that it names, each with its map.
    entries: BTreeSet<(String, String)>,
}

impl When {
    /// Compiles and checks an expression. This CEL library has no type checker, so names are checked in the syntax
    /// tree, and each condition is tried on sample values.
    pub fn new(source: &str, schema: &FactSchema) -> Result<Self> {
        ensure!(source.len() <= LONGEST, "it is longer than {LONGEST} bytes");
        let (program, mentions) = std::thread::scope(|scope| {
            let parser = std::thread::Builder::new().stack_size(PARSER_STACK).spawn_scoped(scope, || parse(source))?;
            parser.join().unwrap_or_else(|_| Err(anyhow!("it is not CEL")))
        })?;

        let asked = RequestFacts { source: Some([192, 0, 2, 1].into()), ..RequestFacts::default() };
        let mut variables = variables(schema, &Facts::default(), schema.family, &asked, Timestamp::UNIX_EPOCH);
        for (variable, fact) in &mentions.facts {
            let known = variables.iter().filter(|(name, _)| name == variable).flat_map(|(_, facts)| facts.keys());
            ensure!(
                known.clone().any(|known| known == fact),
                "there is no fact {variable}.{fact}{}",
                suggest(fact, known)
            );
        }
        for (_, facts) in &mut variables {
            for sample in facts.values_mut() {
                match sample {
                    Value::Object(entries) => {
                        entries.extend(mentions.words.iter().map(|word| (word.clone(), json!("1"))))
                    }
                    Value::Array(items) => items.push(json!("1")),
                    Value::String(text) => "1".clone_into(text),
                    _ => {}
                }
            }
        }
        try_parts(&mentions, &variables)?;
        let keys = schema
            .keys
            .iter()
            .map(|key| key.name.clone())
            .filter(|key| mentions.facts.iter().any(|(_, fact)| fact == key));
        Ok(Self { source: source.to_owned(), keys: keys.collect(), entries: mentions.entries, program })
    }

    /// Whether it reads a fact that the machine lacks, and that the cloud may yet fill in.
    pub fn reads_a_late_fact(&self, schema: &FactSchema, facts: &Facts) -> bool {
        let mut late = schema.keys.iter().filter(|key| key.arrives_late && self.keys.contains(&key.name));
        late.any(|key| match facts.maps.get(&key.name) {
            Some(map) => {
                map.is_empty() || self.entries.iter().any(|(of, entry)| *of == key.name && !map.contains_key(entry))
            }
            None => facts.values.get(&key.name).is_none_or(Vec::is_empty),
        })
    }

    pub fn holds(&self, variables: &Variables) -> Result<bool> {
        match self.program.execute(&context(variables)?) {
            Ok(cel::Value::Bool(holds)) => Ok(holds),
            Ok(other) => bail!("it gives a {}", other.type_of()),
            Err(error) => bail!("{}", printable(&error.to_string())),
        }
    }
}

fn parse(source: &str) -> Result<(Program, Mentions)> {
    let program = ENVIRONMENT
        .compile(source)
        .map_err(|errors| anyhow!("{}", printable(errors.to_string().lines().next().unwrap_or_default())))?;
    let mut mentions = Mentions::default();
    mentions.visit(&program.expression().expr, true, 0);
    ensure!(mentions.depth <= DEEPEST, "it nests more than {DEEPEST} deep");
    ensure!(
        super::cost::passes(&program.expression().expr) <= MOST_PASSES,
        "its loops could take more than {MOST_PASSES} passes; nest fewer of them"
    );
    Ok((program, mentions))
}

/// Evaluates each part of the expression separately, because `false && nonsense` would hide an error.
fn try_parts(mentions: &Mentions, samples: &Variables) -> Result<()> {
    let mut context = context(samples)?;
    let evaluate =
        |context: &Context<'_, '_>, expr: &Expr| context.resolve(&cel::IdedExpr { id: 0, expr: expr.clone() });
    for (variable, range) in &mentions.loops {
        let sample = match evaluate(&context, range) {
            Ok(cel::Value::List(items)) => items.first().cloned(),
            _ => None,
        };
        context.add_variable_from_value(variable.as_str(), sample.unwrap_or_else(|| "1".into()));
    }
    for (part, is_condition) in &mentions.parts {
        match evaluate(&context, part) {
            Ok(value) => ensure!(
                !is_condition || matches!(value, cel::Value::Bool(_)),
                "it must be true or false, and gives a {}",
                value.type_of()
            ),
            // Ignore these errors. They depend on the sample's values, and say nothing about a real machine.
            Err(
                ExecutionError::IndexOutOfBounds(_)
                | ExecutionError::DivisionByZero(_)
                | ExecutionError::RemainderByZero(_)
                | ExecutionError::NoSuchKey(_),
            ) => {}
            Err(ExecutionError::FunctionError { function, .. }) if function != "matches" => {}
            // Names that start with `@` are a macro's internal variables.
            Err(ExecutionError::UndeclaredReference(name)) if name.starts_with('@') => {}
            Err(error) => bail!("{error}"),
        }
    }
    // Refuse comparisons between types. CEL finds them unequal, so `account != 111122223333` would exclude no one.
    let kind = |value: &cel::Value| match value {
        cel::Value::Int(_) | cel::Value::UInt(_) | cel::Value::Float(_) => "number".to_owned(),
        other => other.type_of().to_string(),
    };
    for (left, right, is_membership) in &mentions.comparisons {
        let (Ok(left), Ok(right)) = (evaluate(&context, left), evaluate(&context, right)) else { continue };
        let others = match right {
            cel::Value::List(items) if *is_membership => items.to_vec(),
            _ if *is_membership => vec!["key".into()],
            right => vec![right],
        };
        if let Some(other) = others.iter().find(|other| kind(other) != kind(&left)) {
            bail!("it compares a {} with a {}, which are never equal", kind(&left), kind(other));
        }
    }
    Ok(())
}

pub type Variables = [(&'static str, Map<String, Value>); 2];

pub fn variables(
    schema: &FactSchema,
    facts: &Facts,
    authorizer: &str,
    asked: &RequestFacts,
    now: Timestamp,
) -> Variables {
    let source = asked.source.map(|source| source.to_string()).unwrap_or_default();
    let request = [("authorizer", authorizer), ("credential", asked.credential.as_str()), ("sourceAddress", &source)];
    [
        ("machine", schema.view(facts, now)),
        ("request", request.into_iter().map(|(name, value)| (name.to_owned(), json!(value))).collect()),
    ]
}

fn context(variables: &Variables) -> Result<Context<'static, 'static>> {
    let mut context = Context::with_env(Arc::clone(&ENVIRONMENT));
    for (name, facts) in variables {
        // Convert integers as signed. From JSON they would be unsigned, and CEL cannot mix those with plain numbers in
        // a sum.
        let convert = |value: &Value| value.as_i64().map_or_else(|| cel::to_value(value), |number| Ok(number.into()));
        let facts: Result<std::collections::HashMap<String, cel::Value>, _> =
            facts.iter().map(|(fact, value)| convert(value).map(|value| (fact.clone(), value))).collect();
        context.add_variable_from_value(*name, facts?);
    }
    Ok(context)
}
