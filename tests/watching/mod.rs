//! Watches and their caches, as kinds, rights and namespaces come and go.

mod bad_input;
mod lifecycle;
mod long_lists;
mod namespaces;
mod reads;
mod rights;
mod sets;
mod smaller_objects;
mod upgrades;
mod verdicts;
