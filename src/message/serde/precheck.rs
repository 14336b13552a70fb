//! Walks a value before it is serialised, to refuse one that is too deep for the stack or would not arrive as it is.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use conga_core::limits::Limits;
use serde::ser::{self, Serialize};

use super::rounding::{Number, Rounding};
use crate::Error;

/// `Some`s and newtypes take no bytes, but do take stack. Each level of depth may have this many.
pub(super) const WRAPPERS: usize = 4;

/// What a walk over a value finds that its MessagePack form does not record.
#[derive(Default)]
pub(super) struct Findings<'a> {
    /// How many `i128` and how many `u128` it has. Both are written as plain bytes.
    pub wide: Cell<[u32; 2]>,
    /// Fields that its reader skipped, as the type's name and the field's. `check` removes those that the value writes.
    pub skipped: RefCell<BTreeSet<(Name, &'a str)>>,
    pub rounding: RefCell<Rounding>,
}

impl Findings<'_> {
    pub fn count_wide(&self, is_unsigned: bool) {
        let mut counts = self.wide.get();
        counts[usize::from(is_unsigned)] += 1;
        self.wide.set(counts);
    }
}

/// Serialises `value` into nothing, to find its faults and to update `findings`.
pub(super) fn check(value: &impl Serialize, limits: &Limits, findings: &Findings<'_>) -> Result<(), Error> {
    let precheck = Precheck { depth: 0, wrappers: 0, most: limits.nesting.get(), name: "", findings };
    value.serialize(precheck).map(drop).map_err(|Rejection(error)| *error)
}

pub(super) fn too_deep(most: usize) -> Error {
    Error::Limit { limit: "CONGA_MAX_NESTING", most, asked: most + 1 }
}

#[derive(Debug)]
struct Rejection(Box<Error>);

impl std::fmt::Display for Rejection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Rejection {}

impl ser::Error for Rejection {
    fn custom<T: std::fmt::Display>(problem: T) -> Self {
        Self(Error::invalid(problem).into())
    }
}

/// What a value is written as.
#[derive(PartialEq)]
enum Written {
    Nil,
    Other,
}

#[derive(Clone, Copy)]
struct Precheck<'a, 'b> {
    /// The arrays and maps around the value.
    depth: usize,
    wrappers: usize,
    most: usize,
    /// The name of the innermost struct or enum.
    name: Name,
    findings: &'a Findings<'b>,
}

impl Precheck<'_, '_> {
    fn unwrapped(self) -> Result<Self, Rejection> {
        let wrappers = self.wrappers + 1;
        if wrappers / WRAPPERS > self.most {
            Err(Rejection(too_deep(self.most).into()))
        } else {
            Ok(Self { wrappers, ..self })
        }
    }

    fn descend(self, levels: usize) -> Result<Self, Rejection> {
        let depth = self.depth + levels;
        if depth > self.most { Err(Rejection(too_deep(self.most).into())) } else { Ok(Self { depth, ..self }) }
    }
}

macro_rules! scalars {
    ($written:ident: $($method:ident($($type:ty),*))*) => {$(
        fn $method(self, $(_: $type),*) -> Result<Written, Rejection> {
            Ok(Written::$written)
        }
    )*};
}

macro_rules! numbers {
    ($number:path, $is_float:literal: $($method:ident($type:ty))*) => {$(
        fn $method(self, value: $type) -> Result<Written, Rejection> {
            let mut rounding = self.findings.rounding.borrow_mut();
            if rounding.is_possible() {
                rounding.find($number(value.into()), $is_float);
            }
            Ok(Written::Other)
        }
    )*};
}

/// A variant is a map of one entry around its contents.
macro_rules! compounds {
    ($($method:ident $([$name:ident])? ($($type:ty),*) $levels:literal: $trait:ident $($part:ident($($key:ident)?))*;)*) => {
        macro_rules! openings {
            () => {$(
                type $trait = Self;

                fn $method(self, $($name: Name,)? $(_: $type),*) -> Result<Self, Rejection> {
                    Self { $(name: $name,)? depth: self.depth, ..self }.descend($levels)
                }
            )*};
        }

        $(impl ser::$trait for Precheck<'_, '_> {
            type Ok = Written;
            type Error = Rejection;

            $(fn $part<T: Serialize + ?Sized>(&mut self, $($key: Name,)? value: &T) -> Result<(), Rejection> {
                $(self.findings.skipped.borrow_mut().remove(&(self.name, $key));)?
                value.serialize(*self).map(drop)
            })*

            fn end(self) -> Result<Written, Rejection> {
                Ok(Written::Other)
            }
        })*
    };
}

type Name = &'static str;

compounds! {
    serialize_seq(Option<usize>) 1: SerializeSeq serialize_element();
    serialize_tuple(usize) 1: SerializeTuple serialize_element();
    serialize_tuple_struct(Name, usize) 1: SerializeTupleStruct serialize_field();
    serialize_tuple_variant(Name, u32, Name, usize) 2: SerializeTupleVariant serialize_field();
    serialize_map(Option<usize>) 1: SerializeMap serialize_key() serialize_value();
    serialize_struct[owner](usize) 1: SerializeStruct serialize_field(key);
    serialize_struct_variant[owner](u32, Name, usize) 2: SerializeStructVariant serialize_field(key);
}

impl ser::Serializer for Precheck<'_, '_> {
    type Ok = Written;
    type Error = Rejection;

    openings!();
    numbers!(Number::float, true: serialize_f32(f32) serialize_f64(f64));
    numbers!(Number::Whole, false: serialize_i32(i32) serialize_i64(i64) serialize_u32(u32) serialize_u64(u64));
    scalars!(Nil: serialize_none() serialize_unit());
    scalars! {
        Other: serialize_bool(bool) serialize_char(char)
        serialize_i8(i8) serialize_i16(i16) serialize_u8(u8) serialize_u16(u16)
        serialize_str(&str) serialize_bytes(&[u8]) serialize_unit_struct(Name) serialize_unit_variant(Name, u32, Name)
    }

    fn serialize_i128(self, _: i128) -> Result<Written, Rejection> {
        self.findings.count_wide(false);
        Ok(Written::Other)
    }

    fn serialize_u128(self, _: u128) -> Result<Written, Rejection> {
        self.findings.count_wide(true);
        Ok(Written::Other)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<Written, Rejection> {
        if value.serialize(self.unwrapped()?)? == Written::Nil {
            let name = std::any::type_name::<T>();
            return Err(ser::Error::custom(format!("`Some` of an empty `{name}` would arrive as `None`")));
        }
        Ok(Written::Other)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> Result<Written, Rejection> {
        value.serialize(self.unwrapped()?)
    }

    fn serialize_newtype_variant<T>(self, _: Name, _: u32, _: Name, value: &T) -> Result<Written, Rejection>
    where
        T: Serialize + ?Sized,
    {
        value.serialize(self.descend(1)?).map(|_| Written::Other)
    }
}
