//! The command reference is the programs' own help, and other pages use only flags that exist.

use std::collections::BTreeMap;

use super::*;
use crate::released::command_line::{Help, help_text};

const INTRODUCTION: &str = "# Commands

This page is generated from `--help`. The other pages show the commands in use.

The admin's commands use kubectl's kubeconfig, and most take `-o json` or `-o yaml`. On a terminal they show colour, unless
`NO_COLOR` is set, and the long ones show progress. Where one takes a node's name, it takes it in any letter case, or takes the
instance ID or provider ID instead. An ID that no record, Node or recent request has is an error, and changes nothing.

To run them as `kubectl node-authorizer`, put the program on your `PATH` as `kubectl-node_authorizer`:

```sh
ln -s \"$(command -v node-authorizer)\" /usr/local/bin/kubectl-node_authorizer
```
";

/// The name and the help of a command, and of every command under it.
fn helps(name: &str) -> Vec<(String, String)> {
    let help = help_text(name);
    let below = Help::parse(&help).subcommands.into_iter().flat_map(|sub| helps(&format!("{name}.{sub}")));
    std::iter::once((name.replace('.', " "), help.clone())).chain(below).collect()
}

fn all_helps() -> Vec<(String, String)> {
    [helps("node-authorizer"), helps("node-join")].concat()
}

/// A help's text, cut before each option and each heading.
fn parts(help: &str) -> Vec<String> {
    let mut parts = vec![String::new()];
    for line in help.lines().map(str::trim_end) {
        if flag_of(line).is_some() || line.starts_with(|c: char| !c.is_whitespace()) {
            parts.push(String::new());
        }
        *parts.last_mut().unwrap() += &format!("{line}\n");
    }
    parts
}

fn flag_of(part: &str) -> Option<&str> {
    let is_option = part.starts_with("  -") || part.starts_with("      --");
    part.split_whitespace().find(|word| word.starts_with("--")).filter(|_| is_option)
}

/// For each flag, the description that most commands have for it, if three or more have that one.
fn shared_options(helps: &[(String, String)]) -> BTreeMap<String, String> {
    let mut counts = BTreeMap::<String, Vec<String>>::new();
    helps.iter().flat_map(|(_, help)| parts(help)).for_each(|part| counts.entry(words(&part)).or_default().push(part));
    let mut common: Vec<_> = counts.into_values().filter(|copies| copies.len() >= 3).collect();
    common.sort_by_key(Vec::len);
    let longest = |copies: Vec<String>| copies.into_iter().max_by_key(|it| it.lines().count());
    common.into_iter().filter_map(longest).filter_map(|part| Some((flag_of(&part)?.to_owned(), part))).collect()
}

/// clap has two layouts, which differ only in their white space.
fn words(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn the_reference_is_current() {
    let helps = all_helps();
    let shared = shared_options(&helps);
    let section = |(name, help): &(String, String)| {
        let is_shared =
            |part: &String| flag_of(part).and_then(|it| shared.get(it)).is_some_and(|it| words(it) == words(part));
        let is_help = |part: &String| flag_of(part) == Some("--help");
        let (common, own): (Vec<_>, Vec<_>) = parts(help).into_iter().filter(|it| !is_help(it)).partition(is_shared);
        let is_heading = |part: &String| {
            flag_of(part).is_none() && part.trim_end().ends_with(':') && part.trim().lines().count() == 1
        };
        let is_empty =
            |index: usize| is_heading(&own[index]) && own.get(index + 1).is_none_or(|next| flag_of(next).is_none());
        let own: String = (0..own.len()).filter(|index| !is_empty(*index)).map(|index| own[index].as_str()).collect();
        let flags: Vec<_> = common.iter().filter_map(|it| flag_of(it)).map(|flag| format!("`{flag}`")).collect();
        let also =
            if flags.is_empty() { String::new() } else { format!("\n[Also](#shared-options) {}.\n", flags.join(", ")) };
        format!("\n## {name}\n\n```text\n{}\n```\n{also}", own.trim_end())
    };
    let options: Vec<_> =
        shared.iter().filter(|(flag, _)| *flag != "--help").map(|(_, part)| part.trim_end()).collect();
    let options = format!("\n## Shared options\n\n```text\n{}\n```\n", options.join("\n\n"));
    let expected = INTRODUCTION.to_owned() + &options + &helps.iter().map(section).collect::<String>();
    let path = repository().join("docs/reference/commands.md");
    if is_updating() {
        write(&path, &expected);
    }
    assert!(read(&path) == expected, "run docs/update");
}

#[test]
fn every_flag_that_a_page_gives_to_our_programs_exists() {
    let helps = all_helps();
    let mut checked = 0;
    for page in pages() {
        let text = read(&page);
        let scripts = [blocks(&text, "sh"), blocks(&text, "console")].concat().concat().replace("\\\n", " ");
        let prose = text.split("```").step_by(2).collect::<String>().replace('\n', " ");
        for line in scripts.lines().chain(prose.split('`').skip(1).step_by(2)) {
            let line = line.trim_start_matches("$ ").trim_start_matches("/usr/local/bin/");
            let line = line.split(['|', '\'', '#']).next().unwrap();
            let is_short = ["nodes ", "config ", "why ", "init "].iter().any(|start| line.starts_with(start));
            let line = if is_short { format!("node-authorizer {line} ") } else { format!("{line} ") };
            let Some((_, help)) = helps.iter().rfind(|(name, _)| line.starts_with(&format!("{name} "))) else {
                continue;
            };
            for flag in line.split([' ', '=']).filter(|word| word.starts_with("--")) {
                let is_known = help.split([' ', '\n', ',']).any(|word| word == flag);
                assert!(is_known, "{}: {line}", page.display());
                checked += 1;
            }
        }
    }
    assert!(checked > 100);
}
