//! Tells a deleted object from one that has only left its watch's selectors. A watch reports both as deleted.

use kube::core::SelectorExt;

use crate::{
    Error, Key, State,
    cluster::{ErasedHandle, Query, Selection, Transport},
    object::Record,
    values::{error::Result, selector::Fields},
};

/// It asks the server, if the watch has selectors.
pub(crate) async fn has_only_left(handle: &ErasedHandle, key: &Key, transport: &Transport) -> Result<bool> {
    let view = handle.view();
    let identity = &handle.informer().identity;
    let Some(served) = view.served().filter(|_| !identity.selection.is_everything()) else {
        return Ok(false);
    };
    if view.state() == State::Absent {
        return Ok(view.lanes.values().any(|lane| lane.lives_on));
    }
    let selection = Selection { fields: Fields::named(key.name()), ..Selection::default() };
    let query = Query { served: served.clone(), namespace: key.namespace().into(), selection };
    let Selection { labels, fields, .. } = &identity.selection;
    let is_selected = |found: &Record| fields.is_empty() && labels.matches(&found.labels());
    match query.sample(transport).await {
        // The kind has gone, or this version of it; its watch will soon tell which.
        Err(fault) if fault.is_not_found() => Err(view.unavailable(&view.availability).into()),
        Err(fault) => Err(fault.during(format!("look for {} {}", served.kind, key))),
        // It may be a namesake that is deleted again before the watch tells of it, so this deletion must not be dropped.
        Ok(page) if page.records.iter().any(is_selected) => Err(Error::put_off(
            format!("tell of the deletion of {}", key),
            "the watch has yet to show it again",
        )),
        Ok(page) => Ok(!page.records.is_empty()),
    }
}
