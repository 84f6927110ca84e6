/// An argument of each sealed trait's methods. A bound would otherwise let users call them.
#[derive(Clone, Copy, Debug)]
pub struct Token;
