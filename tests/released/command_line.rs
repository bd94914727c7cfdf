//! The subcommands, flags and arguments of both programs, as `--help` shows them.

use super::*;
use crate::support::process::{NODE_AUTHORIZER, NODE_JOIN, command};

#[test]
fn keeps_every_subcommand_flag_value_default_and_variable_and_requires_no_more() {
    for fixture in releases().iter().flat_map(|release| entries(&release.join("help"))) {
        let released = Help::parse(&read(&fixture));
        let current = Help::parse(&help_text(stem(&fixture)));
        assert_kept(&fixture, &released.offered, &current.offered);
        let added: Vec<_> = current.required.difference(&released.required).collect();
        assert!(added.is_empty(), "{} did not require {added:?}", fixture.display());
    }
}

#[test]
fn reads_the_same_from_both_of_claps_layouts() {
    let one_line = Help::parse(&command(NODE_JOIN).arg("-h").run().ok());
    let multi_line = Help::parse(&help_text("node-join"));
    assert_eq!(one_line.offered, multi_line.offered);
    for fact in ["--layout accepts kubeadm", "--timeout defaults to 5m", "argument 1 accepts sync"] {
        assert!(one_line.offered.contains(fact), "{fact}");
    }
}

/// The help for a name such as `node-authorizer.nodes.list`.
pub fn help_text(name: &str) -> String {
    let mut words = name.split('.');
    let program = if words.next() == Some("node-join") { NODE_JOIN } else { NODE_AUTHORIZER };
    command(program).args(words).arg("--help").run().ok()
}

/// What a page of help promises, apart from its wording and layout.
#[derive(Default)]
pub struct Help {
    pub subcommands: Vec<String>,
    offered: Facts,
    required: Facts,
}

impl Help {
    pub fn parse(page: &str) -> Self {
        let mut help = Self::default();
        let usage = page.lines().find(|line| line.starts_with("Usage:")).unwrap();
        help.required.extend(usage.split(' ').filter(|word| word.starts_with("--")).map(str::to_owned));

        // Each flag or argument has a first line, and then any lines that are indented further.
        let mut options: Vec<Vec<&str>> = Vec::new();
        let mut heading = "";
        for line in page.lines().skip_while(|line| *line != usage).filter(|line| !line.trim().is_empty()) {
            let content = line.trim();
            let indent = line.len() - line.trim_start().len();
            if indent == 0 {
                heading = content;
            } else if heading == "Commands:" {
                let name = content.split(' ').next().filter(|name| indent == 2 && *name != "help");
                help.subcommands.extend(name.map(str::to_owned));
            } else if indent <= 6 && content.starts_with(['-', '<', '[']) {
                options.push(vec![content]);
            } else if let Some(option) = options.last_mut() {
                option.push(content);
            }
        }
        help.offered.extend(help.subcommands.iter().map(|name| format!("subcommand {name}")));

        let (flags, arguments): (Vec<_>, Vec<_>) = options.iter().partition(|lines| lines[0].starts_with('-'));
        for lines in flags {
            let kind = if syntax(lines).contains('<') { "takes a value" } else { "is a switch" };
            for name in syntax(lines).split([' ', ',', '[', '.']).filter(|word| word.starts_with('-')) {
                help.offered.insert(format!("{name} {kind}"));
                help.add_details(name, lines);
            }
        }
        // A script depends on an argument's position, and not on its name.
        for (index, lines) in arguments.into_iter().enumerate() {
            let name = format!("argument {}", index + 1);
            help.add_details(&name, lines);
            if syntax(lines).starts_with('<') {
                help.required.insert(name.clone());
            }
            help.offered.insert(name);
        }
        help
    }

    fn add_details(&mut self, name: &str, lines: &[&str]) {
        let description = lines.join(" ");
        let note = |label: &str| Some(description.rsplit_once(&format!("[{label}: "))?.1.split_once(']')?.0);
        if syntax(lines).ends_with("...") {
            self.offered.insert(format!("{name} repeats"));
        }
        // clap quotes a default that has spaces. One without quotes is prose, such as "the host name".
        if let Some(default) = note("default").filter(|default| default.starts_with('"') || !default.contains(' ')) {
            self.offered.insert(format!("{name} defaults to {default}"));
        }
        if let Some(variable) = note("env") {
            self.offered.insert(format!("{name} reads {}", variable.trim_end_matches('=')));
        }
        let inline = note("possible values").into_iter().flat_map(|values| values.split(", "));
        let listed = lines.iter().skip_while(|line| **line != "Possible values:");
        let listed = listed.filter_map(|line| line.strip_prefix("- ")?.split(':').next());
        self.offered.extend(inline.chain(listed).map(|value| format!("{name} accepts {value}")));
    }
}

/// The part before the description, such as `-o, --output <FORMAT>`.
fn syntax<'a>(lines: &[&'a str]) -> &'a str {
    lines[0].split("  ").next().unwrap()
}
