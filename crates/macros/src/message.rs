//! `#[conga::message]`.

use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote};
use syn::meta::ParseNestedMeta;
use syn::{Attribute, Data, DeriveInput, Error, Field, Fields, Generics, Ident, LitStr, Result, Type, parse_quote};

#[derive(Default)]
pub struct Options {
    reply: Option<Type>,
    name: Option<LitStr>,
}

impl Options {
    pub fn parse(&mut self, meta: ParseNestedMeta<'_>) -> Result<()> {
        if meta.path.is_ident("reply") {
            self.reply = Some(meta.value()?.parse()?);
        } else if meta.path.is_ident("name") {
            self.name = Some(meta.value()?.parse()?);
        } else {
            return Err(meta.error("expected `reply = Type` or `name = \"…\"`"));
        }
        Ok(())
    }
}

pub fn expand(options: Options, mut item: DeriveInput) -> Result<TokenStream> {
    if let Some(lifetime) = item.generics.lifetimes().next() {
        return Err(Error::new_spanned(lifetime, "a message owns its data, so it takes no lifetime"));
    }
    let name = options.name.map_or_else(|| item.ident.to_string(), |name| name.value());
    // rkyv derives from a copy, so that the user's own item keeps its types as they were written.
    let mut copy = item.clone();
    let checks = check_fields(&mut copy);
    let layout = layout(&copy, &name)?;
    let reply = options.reply.unwrap_or_else(|| parse_quote!(()));
    let (ident, generics) = (item.ident.clone(), item.generics.clone());
    let (parameters, arguments, bounds) = generics.split_for_impl();

    let mut as_message = generics.clone();
    let message_bounds: [syn::WherePredicate; 2] =
        [parse_quote!(Self: ::conga::Data), parse_quote!(#reply: ::conga::Data)];
    let fingerprint = if generics.params.is_empty() {
        quote! {
            static FINGERPRINT: ::std::sync::OnceLock<u64> = ::std::sync::OnceLock::new();
            *FINGERPRINT.get_or_init(::conga::__private::fingerprint::<Self>)
        }
    } else {
        as_message.make_where_clause().predicates.extend(message_bounds);
        quote!(::conga::__private::cached_fingerprint::<Self>())
    };
    let message_bounds = &as_message.where_clause;

    let mut as_reply = generics.clone();
    as_reply.params.push(parse_quote!(__A: ::conga::actix::Actor));
    as_reply.params.push(parse_quote!(__M: ::conga::actix::Message<Result = Self>));
    let reply_parameters = as_reply.split_for_impl().0;

    let derives = rkyv_derives(&mut copy);
    drop_rkyv_attributes(&mut item);
    Ok(quote! {
        #item
        #checks
        #derives
        #[::conga::__private::erase]
        #copy
        #layout

        impl #parameters ::conga::Message for #ident #arguments #message_bounds {
            const NAME: &'static str = #name;
            type Reply = #reply;

            #[inline]
            fn fingerprint() -> u64 {
                // The error of `Reply`'s own bound names only rkyv's trait.
                const { ::conga::__private::message_field::<#reply>() };
                #fingerprint
            }
        }

        impl #reply_parameters ::conga::actix::dev::MessageResponse<__A, __M> for #ident #arguments #bounds {
            fn handle(self, _: &mut __A::Context, answer: ::std::option::Option<::conga::actix::dev::OneshotSender<Self>>) {
                if let ::std::option::Option::Some(answer) = answer {
                    let _ = answer.send(self);
                }
            }
        }
    })
}

fn mentions(tokens: TokenStream, wanted: &dyn Fn(&Ident) -> bool) -> bool {
    tokens.into_iter().any(|token| match token {
        TokenTree::Ident(ident) => wanted(&ident),
        TokenTree::Group(group) => mentions(group.stream(), wanted),
        _ => false,
    })
}

fn fields(data: &mut Data) -> Vec<&mut Field> {
    match data {
        Data::Struct(data) => data.fields.iter_mut().collect(),
        Data::Enum(data) => data.variants.iter_mut().flat_map(|variant| &mut variant.fields).collect(),
        Data::Union(_) => Vec::new(),
    }
}

/// Makes each field's type depend on a constant that compiles only if the type can travel. The compiler says nothing
/// more of a type that depends on an error, so a bad field gives one error, and not one for each use in rkyv's code.
fn check_fields(item: &mut DeriveInput) -> TokenStream {
    // A constant cannot name a parameter, and one that names the message might depend on itself.
    let mut barred = vec![item.ident.clone(), format_ident!("Self")];
    barred.extend(item.generics.type_params().map(|parameter| parameter.ident.clone()));
    barred.extend(item.generics.const_params().map(|parameter| parameter.ident.clone()));
    let mut checks = TokenStream::new();
    for (place, Field { ty, .. }) in fields(&mut item.data).into_iter().enumerate() {
        if !mentions(ty.to_token_stream(), &|ident| barred.contains(ident)) {
            let check = format_ident!("__{}_FIELD_{}", item.ident, place, span = Span::call_site());
            checks.extend(quote! {
                #[allow(non_upper_case_globals)]
                const #check: usize = ::conga::__private::message_field::<#ty>();
            });
            *ty = parse_quote!(::conga::__private::Checked<#ty, #check>);
        }
    }
    checks
}

fn drop_rkyv_attributes(item: &mut DeriveInput) {
    let strip = |attributes: &mut Vec<Attribute>| attributes.retain(|attribute| !attribute.path().is_ident("rkyv"));
    strip(&mut item.attrs);
    if let Data::Enum(data) = &mut item.data {
        data.variants.iter_mut().for_each(|variant| strip(&mut variant.attrs));
    }
    fields(&mut item.data).into_iter().for_each(|field| strip(&mut field.attrs));
}

/// rkyv bounds its impls on every field's type, which never resolves for a recursive one. Only fields
/// that depend on a type parameter need such a bound, so the others go without.
fn rkyv_derives(item: &mut DeriveInput) -> TokenStream {
    let parameters: Vec<Ident> = item.generics.type_params().map(|parameter| parameter.ident.clone()).collect();
    for field in fields(&mut item.data) {
        let recurs = mentions(field.ty.to_token_stream(), &|ident| *ident == item.ident || ident == "Self");
        if recurs || !mentions(field.ty.to_token_stream(), &|ident| parameters.contains(ident)) {
            field.attrs.push(parse_quote!(#[rkyv(omit_bounds)]));
        }
    }
    quote! {
        #[derive(::conga::rkyv::Archive, ::conga::rkyv::Serialize, ::conga::rkyv::Deserialize)]
        #[rkyv(
            crate = ::conga::rkyv,
            archive_bounds(#(#parameters: ::conga::rkyv::Archive),*),
            serialize_bounds(__S: ::conga::__private::Encode, #(#parameters: ::conga::rkyv::Serialize<__S>),*),
            deserialize_bounds(
                __D: ::conga::__private::Decode,
                #(::conga::rkyv::Archived<#parameters>: ::conga::rkyv::Deserialize<#parameters, __D>),*
            ),
            bytecheck(bounds(
                __C: ::conga::__private::Check,
                #(::conga::rkyv::Archived<#parameters>: ::conga::rkyv::bytecheck::CheckBytes<__C>),*
            )),
        )]
    }
}

fn layout(item: &DeriveInput, name: &str) -> Result<TokenStream> {
    let describe = |fields: &Fields| -> TokenStream {
        let each = fields.iter().zip(fields.members()).map(|(field, member)| {
            let (name, ty) = (member.to_token_stream().to_string(), &field.ty);
            quote!(shape.word(#name); shape.of::<#ty>();)
        });
        each.collect()
    };
    let body = match &item.data {
        Data::Struct(data) => describe(&data.fields),
        Data::Enum(data) => {
            let each = data.variants.iter().map(|variant| {
                let discriminant = variant.discriminant.as_ref().map(|(_, value)| value.to_token_stream());
                let (label, fields) =
                    (format!("|{}={}", variant.ident, quote!(#discriminant)), describe(&variant.fields));
                quote!(shape.word(#label); #fields)
            });
            each.collect()
        }
        Data::Union(_) => return Err(Error::new_spanned(&item.ident, "a message is a struct or an enum")),
    };
    let types: Vec<Type> = fields(&mut item.data.clone()).into_iter().map(|field| field.ty.clone()).collect();
    let footprint = if item.generics.params.is_empty() {
        quote! {
            static FOOTPRINT: ::std::sync::OnceLock<usize> = ::std::sync::OnceLock::new();
            *FOOTPRINT.get_or_init(<Self as ::conga::__private::Layout>::measure)
        }
    } else {
        quote!(<Self as ::conga::__private::Layout>::measure_once())
    };
    let mut generics: Generics = item.generics.clone();
    generics.type_params_mut().for_each(|parameter| parameter.bounds.push(parse_quote!(::conga::__private::Layout)));
    let (ident, (parameters, arguments, bounds)) = (&item.ident, generics.split_for_impl());
    Ok(quote! {
        impl #parameters ::conga::__private::Layout for #ident #arguments #bounds {
            const BYTES: usize = ::std::mem::size_of::<Self>();
            const IS_FLAT: bool = true #(&& <#types as ::conga::__private::Layout>::IS_FLAT)*;

            #[inline]
            fn footprint() -> usize {
                #footprint
            }

            fn describe(shape: &mut ::conga::__private::Shape) {
                shape.word(#name);
                #body
            }
        }
    })
}
