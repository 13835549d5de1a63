//! Every link in the manual, and every mention of a page elsewhere, leads somewhere.

use std::path::Path;

use crate::support::markdown::{Page, pages};
use crate::support::*;

tests![
    each_link_and_anchor_in_the_manual_exists: ANY,
    each_page_that_the_code_names_exists: ANY,
    the_readme_leads_to_every_page: ANY,
];

/// Whether a path in the repository exists, with its `#anchor` if it has one.
fn exists(target: &str) -> bool {
    let (path, anchor) = target.split_once('#').map_or((target, None), |(path, anchor)| (path, Some(anchor)));
    Path::new("source").join(path).exists()
        && anchor.is_none_or(|anchor| Page::read(path).anchors.iter().any(|known| known == anchor))
}

fn each_link_and_anchor_in_the_manual_exists() {
    assert!(exists("README.md#limits") && !exists("README.md#limit") && !exists("docs/none.md"));
    let (mut count, mut broken) = (0, Vec::new());
    for page in pages() {
        for link in Page::read(&page).links.into_iter().filter(|link| !link.starts_with("https://")) {
            let beside = Path::new(&page).with_file_name(&link).display().to_string();
            count += 1;
            if !exists(&if link.starts_with('#') { format!("{page}{link}") } else { beside }) {
                broken.push(format!("{page}: {link}"));
            }
        }
    }
    assert!(count > 100 && broken.is_empty(), "of {count} links, these are broken: {broken:#?}");
}

fn each_page_that_the_code_names_exists() {
    let found = sh(r"cd source && grep -rhoE 'docs/[a-z-]+\.md(#[a-z0-9_-]+)?' src mount-helpers").ok();
    let broken: Vec<&str> = found.lines().filter(|target| !exists(target)).collect();
    assert!(broken.is_empty(), "{broken:#?}");
}

fn the_readme_leads_to_every_page() {
    let links = Page::read("README.md").links;
    let missing: Vec<String> =
        pages().into_iter().filter(|page| page != "README.md" && !links.contains(page)).collect();
    assert!(missing.is_empty(), "{missing:#?}");
}
