//! Every link leads to a file and a heading that exist.

use super::*;

fn prose(page: &Path) -> String {
    read(page).split("```").step_by(2).collect()
}

/// The anchors that GitHub gives a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: &str| -> String {
        let text = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        text.chars().filter(|c| c.is_alphanumeric() || "-_".contains(*c)).collect()
    };
    prose(page).lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

/// Each link within the repository, as a file and an anchor.
fn links(page: &Path) -> Vec<(PathBuf, String)> {
    let text = prose(page);
    let targets = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
    let resolve = |target: &str| {
        let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
        (if file.is_empty() { page.to_owned() } else { page.with_file_name(file) }, anchor.to_owned())
    };
    targets.filter(|target| !target.starts_with("https://")).map(resolve).collect()
}

#[test]
fn no_link_is_broken() {
    let mut broken = Vec::new();
    for page in pages() {
        for (file, anchor) in links(&page) {
            if !file.exists() || !(anchor.is_empty() || anchors(&file).contains(&anchor)) {
                broken.push(format!("{}: {}#{anchor}", page.display(), file.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_index_lists_every_page() {
    let index = repository().join("docs/README.md");
    let listed: Vec<_> = links(&index).into_iter().map(|(file, _)| file).collect();
    for page in pages().iter().filter(|page| page.starts_with(repository().join("docs")) && **page != index) {
        assert!(listed.contains(page), "{}", page.display());
    }
}

#[test]
fn the_programs_and_the_chart_name_only_pages_that_exist() {
    let mut named = 0;
    for file in
        ["src", "charts", "deploy", "docs/examples", "examples"].iter().flat_map(|folder| files(folder.as_ref()))
    {
        let text = std::fs::read_to_string(&file).unwrap_or_default();
        let words = text.split(|c: char| !c.is_alphanumeric() && !"/-.".contains(c)).map(|it| it.trim_end_matches('.'));
        for page in words.filter(|word| word.starts_with("docs/") && word.ends_with(".md")) {
            assert!(repository().join(page).exists(), "{} names {page}", file.display());
            named += 1;
        }
    }
    assert!(named > 10);
}
