//! `#[derive(Offload)]`. Use it through `cuheap`, which exports it beside the trait.

use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Attribute, Data, DeriveInput, Error, Generics, Ident, Member, Result, Type};
use syn::{TypeParamBound, WherePredicate, parse_quote};

/// Gives a struct a C layout for `read_deep` and `read_write_deep`: its fields in order, with C's
/// padding. A field marked `#[offload(skip)]` is left out, and may have any type.
#[proc_macro_derive(Offload, attributes(offload))]
pub fn derive_offload(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    let expanded = syn::parse(input).and_then(|input| expand(&input));
    expanded.unwrap_or_else(Error::into_compile_error).into()
}

/// A field that the kernel gets.
struct Field<'a> {
    member: Member,
    ty: &'a Type,
}

/// The fields that are not skipped, and whether any is.
fn fields_of(input: &DeriveInput) -> Result<(Vec<Field<'_>>, bool)> {
    let refuse = |keyword: &dyn ToTokens, what, cure| {
        let message = format!("`Offload` can be derived only for a struct, not {what}; {cure}");
        Err(Error::new_spanned(keyword, message))
    };
    let all = match &input.data {
        Data::Struct(data) => &data.fields,
        Data::Enum(data) => {
            let cure = "a kernel could write a variant that does not exist, so use an integer";
            return refuse(&data.enum_token, "an enum", cure);
        }
        Data::Union(data) => {
            let cure = "a union that is `Pod` needs no derive";
            return refuse(&data.union_token, "a union", cure);
        }
    };
    if let Some(attribute) = input.attrs.iter().find(is_ours) {
        let message = "`#[offload(skip)]` belongs on a field, and a struct takes no options";
        return Err(Error::new_spanned(attribute, message));
    }
    let mut fields = Vec::new();
    for (member, field) in all.members().zip(all) {
        if !is_skipped(&field.attrs)? {
            let ty = &field.ty;
            fields.push(Field { member, ty });
        }
    }
    let has_skipped = fields.len() < all.len();
    Ok((fields, has_skipped))
}

fn is_ours(attribute: &&Attribute) -> bool {
    attribute.path().is_ident("offload")
}

fn is_skipped(attributes: &[Attribute]) -> Result<bool> {
    let mut is_skipped = false;
    for attribute in attributes.iter().filter(is_ours) {
        attribute.parse_nested_meta(|option| {
            is_skipped = option.path.is_ident("skip");
            match is_skipped {
                true => Ok(()),
                false => Err(option.error("the only option is `#[offload(skip)]`")),
            }
        })?;
    }
    Ok(is_skipped)
}

/// Whether some path in `tokens` begins with an identifier that `is_wanted`.
fn mentions(tokens: TokenStream, is_wanted: &dyn Fn(&Ident) -> bool) -> bool {
    let mut colons = 0;
    tokens.into_iter().any(|token| {
        let is_qualified = colons == 2;
        let is_colon = matches!(&token, TokenTree::Punct(punct) if punct.as_char() == ':');
        colons = if is_colon { colons + 1 } else { 0 };
        match token {
            TokenTree::Ident(ident) => !is_qualified && is_wanted(&ident),
            TokenTree::Group(group) => mentions(group.stream(), is_wanted),
            _ => false,
        }
    })
}

/// The types of fields whose markers depend on the struct's type parameters, each once. A bound on a
/// field that holds the struct itself would be circular, and the other bounds imply it.
fn generic_types<'a>(input: &DeriveInput, fields: &[Field<'a>]) -> Vec<&'a Type> {
    let is_itself = |ident: &Ident| *ident == input.ident || ident == "Self";
    let recurs = (fields.iter()).any(|field| mentions(field.ty.to_token_stream(), &is_itself));
    // Such a field's marker is inferred, which a second bound on one parameter would prevent.
    let is_parameter = |ident: &Ident| {
        input.generics.type_params().any(|it| it.ident == *ident)
            && !(recurs && is_declared_offload(&input.generics, ident))
    };
    let mut types = Vec::new();
    for Field { ty, .. } in fields {
        if mentions(ty.to_token_stream(), &is_parameter)
            && !mentions(ty.to_token_stream(), &is_itself)
            && position(&types, ty).is_none()
        {
            types.push(*ty);
        }
    }
    types
}

/// Whether the struct itself asks for `parameter: Offload`.
fn is_declared_offload(generics: &Generics, parameter: &Ident) -> bool {
    let inline = generics.type_params().filter(|it| it.ident == *parameter);
    let predicates = generics.where_clause.iter().flat_map(|it| &it.predicates);
    let later = predicates.filter_map(|predicate| match predicate {
        WherePredicate::Type(it) if *parameter == it.bounded_ty.to_token_stream().to_string() => {
            Some(&it.bounds)
        }
        _ => None,
    });
    let mut bounds = inline.map(|it| &it.bounds).chain(later).flatten();
    bounds.any(|bound| {
        matches!(bound, TypeParamBound::Trait(bound)
            if bound.path.segments.last().is_some_and(|last| last.ident == "Offload"))
    })
}

fn position(types: &[&Type], wanted: &Type) -> Option<usize> {
    let text = |ty: &Type| ty.to_token_stream().to_string();
    types.iter().position(|ty| text(ty) == text(wanted))
}

fn expand(input: &DeriveInput) -> Result<TokenStream> {
    let (name, (fields, has_skipped)) = (&input.ident, fields_of(input)?);
    let generic = generic_types(input, &fields);
    let markers: Vec<_> = (0..generic.len())
        .map(|index| format_ident!("__M{index}"))
        .collect();

    // The markers are parameters in both impls, since a field's type may be too private to name.
    let (mut deep, mut offload) = (input.generics.clone(), input.generics.clone());
    for (ty, marker) in generic.iter().zip(&markers) {
        for (generics, bound) in [
            (&mut deep, quote!(__cuheap::Deep<#marker>)),
            (&mut offload, quote!(::cuheap::Offload<Marker = #marker>)),
        ] {
            generics.params.push(parse_quote!(#marker));
            (generics.make_where_clause().predicates).push(parse_quote!(#ty: #bound));
        }
    }
    let mut deep_marker = quote!((#(#markers,)*));
    let mut offload_marker = quote!(__cuheap::Nested<#deep_marker>);

    // A struct with no parameters may be `Pod` as well, and then travels as it is.
    let mut probe = TokenStream::new();
    if input.generics.params.is_empty() {
        let probed = quote!(__cuheap::Probed<#name, __IS_POD>);
        deep.params.push(parse_quote!(__M));
        (deep.make_where_clause().predicates).push(parse_quote!(#probed: __cuheap::HasFields<__M>));
        deep_marker = quote!(__M);
        offload_marker = quote!(<#probed as __cuheap::HasMarker>::Marker);
        probe = quote! {
            use __cuheap::NotPod as _;
            const __IS_POD: bool = __cuheap::Probe::<#name>::IS_POD;
        };
        if has_skipped {
            let message = "a `Pod` struct travels as it is, so it cannot skip a field";
            probe.extend(quote!(::core::assert!(!__IS_POD, #message);));
        }
    }

    let (mut layouts, mut reads, mut writes) = (Vec::new(), Vec::new(), Vec::new());
    for Field { member, ty } in &fields {
        let marker = position(&generic, ty).map_or(quote!(_), |at| markers[at].to_token_stream());
        // With the field's span an error points at the field, and with one path it is shown once.
        let path = quote_spanned!(ty.span()=> <#ty as __cuheap::Deep<#marker>>);
        let at = quote!(__cuheap::advance(&mut __at, #path::LAYOUT));
        layouts.push(quote!(#path::LAYOUT));
        reads.push(quote!((#path::lay_out)(&self.#member, __image, #at);));
        writes.push(quote!((#path::lay_out_mut)(&mut self.#member, __image, #at);));
    }

    let (_, arguments, _) = input.generics.split_for_impl();
    let (deep_parameters, _, deep_bounds) = deep.split_for_impl();
    let (offload_parameters, _, offload_bounds) = offload.split_for_impl();
    Ok(quote! {
        const _: () = {
            use ::cuheap::__derive as __cuheap;
            #probe

            #[automatically_derived]
            impl #deep_parameters __cuheap::Deep<__cuheap::Nested<#deep_marker>> for #name #arguments
            #deep_bounds
            {
                const LAYOUT: ::core::alloc::Layout = __cuheap::struct_layout(&[#(#layouts),*]);

                #[inline]
                fn lay_out<'__a>(&'__a self, __image: &mut __cuheap::Image<'__a>, mut __at: usize) {
                    #(#reads)*
                }

                #[inline]
                fn lay_out_mut<'__a>(
                    &'__a mut self,
                    __image: &mut __cuheap::Image<'__a>,
                    mut __at: usize,
                ) {
                    #(#writes)*
                }
            }

            #[automatically_derived]
            impl #offload_parameters ::cuheap::Offload for #name #arguments #offload_bounds {
                type Marker = #offload_marker;
            }
        };
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_refusal_names_its_cause() {
        for (source, cause) in [
            ("enum Cell { Empty, Full(f32) }", "not an enum"),
            ("union Bits { a: u32, b: f32 }", "not a union"),
            ("struct Row(#[offload(skipped)] u8);", "the only option"),
            ("#[offload(skip)] struct Row(u8);", "belongs on a field"),
        ] {
            let error = expand(&syn::parse_str(source).unwrap()).unwrap_err();
            assert!(error.to_string().contains(cause), "{source}: {error}");
        }
    }
}
