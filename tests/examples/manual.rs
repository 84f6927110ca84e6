//! The manual's Rust is compiled by doctests and by `.ci/install`. This checks that no block is left out.

use std::{fs, path::Path};

use crate::support::*;

#[test]
fn every_block_of_rust_is_compiled() -> Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let list =
        include_str!("../../examples/lib.rs").lines().find_map(|line| line.strip_prefix("compile_pages!("));
    let doctested = Vec::from_iter(list.unwrap().trim_end_matches(");").split(' '));
    let install = include_str!("../../.ci/install");

    let mut pages = vec![root.join("README.md"), root.join("CONTRIBUTING.md")];
    pages.extend(fs::read_dir(root.join("docs"))?.map(|entry| entry.unwrap().path()));
    let mut left_out = Vec::new();
    for path in pages {
        let (page, text) = (path.file_stem().unwrap().to_str().unwrap(), fs::read_to_string(&path)?);
        for block in text.split("\n```rust").skip(1) {
            let (attributes, code) = block.split_once('\n').unwrap();
            let first_line = code.lines().next().unwrap();
            let is_installed = first_line.strip_prefix("// ").is_some_and(|file| {
                install.contains(&format!("blocks docs/{page}.md")) && install.contains(file)
            });
            let is_doctest = ["", ",no_run"].contains(&attributes) && doctested.contains(&page);
            if !(is_doctest || is_installed || code.starts_with(include_str!("../../examples/expose.rs"))) {
                left_out.push(format!("{page}: {first_line}"));
            }
        }
    }
    assert_eq!(left_out, [""; 0]);
    Ok(())
}

/// As GitHub names them.
fn anchors(page: &str) -> Vec<String> {
    let anchor = |title: &str| {
        let kept = title.chars().filter(|letter| letter.is_alphanumeric() || " -_".contains(*letter));
        String::from_iter(kept).trim().to_lowercase().replace(' ', "-")
    };
    page.lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn every_link_leads_somewhere() -> Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut broken = Vec::new();
    for entry in fs::read_dir(root)?.chain(fs::read_dir(root.join("docs"))?) {
        let page = entry?.path();
        if page.extension().is_none_or(|extension| extension != "md") {
            continue;
        }
        for rest in fs::read_to_string(&page)?.split("](").skip(1) {
            let link = rest.split(')').next().unwrap();
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name("").join(file) };
            let has_anchor =
                |text: String| anchor.is_empty() || anchors(&text).iter().any(|known| known == anchor);
            if !(link.starts_with("https://") || fs::read_to_string(target).is_ok_and(has_anchor)) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
    Ok(())
}
