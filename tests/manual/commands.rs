//! The command reference is the programs' own help, and other pages use only flags that exist.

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

#[test]
fn the_reference_is_current() {
    let section = |(name, help): (String, String)| {
        let lines: Vec<_> = help.lines().map(str::trim_end).collect();
        format!("\n## {name}\n\n```text\n{}\n```\n", lines.join("\n"))
    };
    let expected = INTRODUCTION.to_owned() + &all_helps().into_iter().map(section).collect::<String>();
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
