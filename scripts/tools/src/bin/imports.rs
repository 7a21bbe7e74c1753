//! Prints which file of a crate uses which, one pair a line. Its argument is the crate's root file.
//!
//! It reads every `use` and every path in code, but not the arguments of macros. A name that a module only passes on, with
//! `use`, counts for the file that defines it. Code under `#[cfg(test)]` is left out.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use syn::visit::{self, Visit};
use syn::{Attribute, Item, UseTree};

/// A path such as `store::redis`, in segments.
type Segments = Vec<String>;

#[derive(Default)]
struct Module {
    file: String,
    /// The names that its `use` items bring in.
    imports: BTreeMap<String, Segments>,
    /// Every path that it uses, as written. A `pub use` is not one.
    paths: Vec<Segments>,
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let is_test = |list: &syn::MetaList| list.path.is_ident("cfg") && list.tokens.to_string() == "test";
    attributes.iter().any(|attribute| attribute.meta.require_list().is_ok_and(is_test))
}

/// Each name that `tree` brings in, with its whole path.
fn flatten(tree: &UseTree, start: &[String]) -> Vec<(String, Segments)> {
    let with = |name: &syn::Ident| match name == "self" && !start.is_empty() {
        true => start.to_vec(),
        false => [start, &[name.to_string()]].concat(),
    };
    match tree {
        UseTree::Path(path) => flatten(&path.tree, &with(&path.ident)),
        UseTree::Group(group) => group.items.iter().flat_map(|tree| flatten(tree, start)).collect(),
        UseTree::Name(name) => vec![(with(&name.ident).pop().unwrap(), with(&name.ident))],
        UseTree::Rename(name) => vec![(name.rename.to_string(), with(&name.ident))],
        UseTree::Glob(_) => vec![("*".into(), start.to_vec())],
    }
}

impl Visit<'_> for Module {
    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}

    fn visit_visibility(&mut self, _: &syn::Visibility) {}

    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        if is_for_tests(&item.attrs) {
            return;
        }
        let names = flatten(&item.tree, &[]);
        if matches!(item.vis, syn::Visibility::Inherited) {
            self.paths.extend(names.iter().map(|(_, path)| path.clone()));
        }
        self.imports.extend(names);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        // A lone lower-case name is a variable or a function, even if a module has the same name.
        let segments: Segments = path.segments.iter().map(|segment| segment.ident.to_string()).collect();
        if segments.len() > 1 || segments[0].starts_with(char::is_uppercase) {
            self.paths.push(segments);
        }
        visit::visit_path(self, path);
    }
}

#[derive(Default)]
struct Crate(BTreeMap<Segments, Module>);

impl Crate {
    /// `folder` is where the module's children are.
    fn add_file(&mut self, name: Segments, file: &Path, folder: &Path) {
        let text = std::fs::read_to_string(file).unwrap_or_else(|error| panic!("{file:?}: {error}"));
        let parsed = syn::parse_file(&text).unwrap_or_else(|error| panic!("{file:?}: {error}"));
        self.add_module(name, &parsed.items, file, folder);
    }

    fn add_module(&mut self, name: Segments, items: &[Item], file: &Path, folder: &Path) {
        let mut module = Module { file: file.to_string_lossy().replace('\\', "/"), ..Module::default() };
        for item in items {
            module.visit_item(item);
            let Item::Mod(child) = item else { continue };
            let folder = folder.join(child.ident.to_string());
            let name = [&name[..], &[child.ident.to_string()]].concat();
            match &child.content {
                _ if is_for_tests(&child.attrs) => {}
                Some((_, items)) => self.add_module(name, items, file, &folder),
                None if folder.join("mod.rs").exists() => {
                    self.add_file(name, &folder.join("mod.rs"), &folder)
                }
                None => self.add_file(name, &folder.with_extension("rs"), &folder),
            }
        }
        self.0.insert(name, module);
    }

    /// The module that `path` leads to from `from`, or that defines it. `None` if it comes from another crate.
    fn resolve(&self, from: &[String], path: &[String]) -> Option<Segments> {
        let mut at = from.to_vec();
        for (place, segment) in path.iter().enumerate() {
            let child = [&at[..], std::slice::from_ref(segment)].concat();
            match (segment.as_str(), self.0[&at].imports.get(segment)) {
                ("crate", _) => at.clear(),
                ("super", _) => _ = at.pop(),
                ("self", _) => {}
                _ if self.0.contains_key(&child) => at = child,
                (_, Some(import)) if import[0] != *segment => {
                    return self.resolve(&at, &[import, &path[place + 1..]].concat());
                }
                _ => return (place > 0).then_some(at),
            }
        }
        Some(at)
    }
}

fn main() {
    let root = std::env::args().nth(1).expect("the crate's root file");
    let (root, mut modules) = (Path::new(&root), Crate::default());
    modules.add_file(Vec::new(), root, root.parent().unwrap());
    let mut pairs = BTreeSet::new();
    for (name, module) in &modules.0 {
        let used = module.paths.iter().filter_map(|path| modules.resolve(name, path));
        pairs.extend(used.map(|used| (&module.file, &modules.0[&used].file)));
    }
    pairs.iter().for_each(|(user, used)| println!("{user}\t{used}"));
}
