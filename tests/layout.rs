//! The rules for `src/` that the compiler does not enforce.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::support::*;

/// A module's path from the crate's root.
type Module = Vec<String>;
type Imports = BTreeMap<Module, BTreeSet<Module>>;

/// Each module under `folder`, with its text.
fn modules(folder: &Path, parent: &Module) -> BTreeMap<Module, String> {
    let mut all = BTreeMap::new();
    for path in std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let module = [parent.clone(), vec![name.to_owned()]].concat();
        match name {
            "bin" => {}
            "lib" | "mod" => _ = all.insert(parent.clone(), read(&path)),
            _ if path.is_dir() => all.extend(modules(&path, &module)),
            _ if path.extension().is_some_and(|kind| kind == "rs") => _ = all.insert(module, read(&path)),
            _ => {}
        }
    }
    all
}

fn source() -> BTreeMap<Module, String> {
    modules(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &Vec::new())
}

/// Expands the path or `use` tree at the start of `text`. Returns its paths, and the text after it.
fn expand(text: &str) -> (Vec<Module>, &str) {
    let text = text.trim_start();
    if let Some(mut rest) = text.strip_prefix('{') {
        let mut all = Vec::new();
        while !rest.trim_start().starts_with('}') {
            let (paths, after) = expand(rest);
            all.extend(paths);
            rest = after[after.find([',', '}']).unwrap()..].trim_start_matches(',');
        }
        return (all, &rest.trim_start()[1..]);
    }
    let (name, rest) = text.split_at(text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len()));
    let (tails, rest) = rest.strip_prefix("::").map_or((vec![Vec::new()], rest), expand);
    (tails.into_iter().map(|tail| [vec![name.to_owned()], tail].concat()).collect(), rest)
}

/// The files that each file names, outside its comments and unit tests. A parent counts as importing its children.
fn imports(all: &BTreeMap<Module, String>) -> Imports {
    let of_file = |(module, text): (&Module, &String)| {
        let code = text.split("\nmod tests {").next().unwrap();
        let code: String = code.lines().map(|line| line.split("//").next().unwrap().to_owned() + "\n").collect();
        let mut named: BTreeSet<Module> =
            all.keys().filter(|it| it.split_last().is_some_and(|(_, up)| up == module)).cloned().collect();
        let starts = ["crate::", "super::"].into_iter().flat_map(|root| code.match_indices(root));
        // A macro's `$crate` path is resolved where the macro is used.
        for (at, _) in starts.filter(|(at, _)| !["::", "pub(in ", "$"].iter().any(|it| code[..*at].ends_with(it))) {
            for path in expand(&code[at..]).0 {
                let mut target = module.clone();
                for part in path {
                    match part.as_str() {
                        "crate" => target.clear(),
                        "super" => _ = target.pop(),
                        _ => target.push(part),
                    }
                }
                while !all.contains_key(&target) {
                    target.pop();
                }
                named.insert(target);
            }
        }
        named.remove(module);
        (module.clone(), named)
    };
    all.iter().map(of_file).collect()
}

/// Removes whatever imports nothing or is imported by nothing, again and again. What is left is in a circle.
fn circles(mut imports: Imports) -> Vec<String> {
    loop {
        let imported: BTreeSet<Module> = imports.values().flatten().cloned().collect();
        let left: BTreeSet<Module> = imports.keys().cloned().collect();
        imports.retain(|module, targets| imported.contains(module) && !targets.is_disjoint(&left));
        if imports.len() == left.len() {
            return left.iter().map(|module| module.join("::")).collect();
        }
    }
}

#[test]
fn the_check_for_circles_finds_one() {
    let files = [("a", "use crate::{b::B, c};"), ("b", "fn f() { super::a::g() }"), ("c", "// crate::a")];
    let all = files.map(|(name, text)| (vec![name.to_owned()], text.to_owned())).into();
    assert_eq!(circles(imports(&all)), ["a", "b"]);
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    assert_eq!(circles(imports(&source())), [] as [&str; 0]);
}

#[test]
fn no_folders_import_each_other_in_a_circle() {
    let top = |module: &Module| module.iter().take(1).cloned().collect::<Module>();
    let mut folders = Imports::new();
    for (module, targets) in imports(&source()) {
        folders.entry(top(&module)).or_default().extend(targets.iter().map(top).filter(|it| *it != top(&module)));
    }
    assert_eq!(circles(folders), [] as [&str; 0]);
}

#[test]
fn every_module_opens_with_what_it_is_for() {
    for (module, text) in source() {
        assert!(text.starts_with("//! "), "{}", module.join("::"));
    }
}

#[test]
fn the_rules_the_decision_the_states_and_the_plan_read_no_clock_and_do_no_io() {
    for (module, text) in source() {
        let name = module.join("::");
        let is_pure = ["policy", "decision", "ledger::state", "client::plan"].iter().any(|it| name.starts_with(it));
        if is_pure && !name.ends_with("::tests") {
            let code = text.split("\nmod tests {").next().unwrap();
            for word in ["::now(", "now_to_the_second", "async fn", "std::fs", "tokio::", "tracing::"] {
                assert!(!code.contains(word), "{name} has {word}");
            }
        }
    }
}
