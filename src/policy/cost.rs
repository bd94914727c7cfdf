//! Estimates how many steps a CEL expression can take, since the evaluator has no limit of its own.

use cel::common::ast::Expr;

use super::mentions::children;

/// The most items that a fact is assumed to have. AWS allows 50 tags, and no other fact is longer.
const LONGEST_FACT: u64 = 50;

/// The number of loop passes, in the worst case.
pub fn passes(expr: &Expr) -> u64 {
    count(expr, longest_literal(expr).max(LONGEST_FACT))
}

/// `unknown` stands for the length of any range that is not written out.
fn count(expr: &Expr, unknown: u64) -> u64 {
    let Expr::Comprehension(each) = expr else {
        return children(expr).into_iter().map(|child| count(child, unknown)).fold(0, u64::saturating_add);
    };
    let range = &each.iter_range.expr;
    let inner = count(&each.loop_step.expr, unknown).max(1);
    length(range, unknown).saturating_mul(inner).saturating_add(count(range, unknown))
}

fn length(range: &Expr, unknown: u64) -> u64 {
    match range {
        Expr::List(list) => list.elements.len() as u64,
        Expr::Call(call) if call.func_name == "_+_" => {
            call.args.iter().map(|part| length(&part.expr, unknown)).fold(0, u64::saturating_add)
        }
        Expr::Comprehension(each) => length(&each.iter_range.expr, unknown),
        _ => unknown,
    }
}

/// The length of the longest literal that a loop could range over. A list can reach a loop through a variable, and a
/// string through `split`.
fn longest_literal(expr: &Expr) -> u64 {
    let own = match expr {
        Expr::List(list) => list.elements.len(),
        Expr::Call(call) if call.func_name == "split" => {
            call.target.as_ref().and_then(|target| super::mentions::word(&target.expr)).map_or(0, str::len)
        }
        _ => 0,
    };
    children(expr).into_iter().map(longest_literal).fold(own as u64, u64::max)
}
